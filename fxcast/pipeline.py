"""The passes, in order."""

import contextlib
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from configparser import ConfigParser
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from fxcast import ops
from fxcast.analysis import autocast, frozen_models, nodes, selectors
from fxcast.analysis.autocast import Region
from fxcast.analysis.decision import LEFT_TO_AUTOCAST, NOT_FLOAT32
from fxcast.analysis.facts import Target
from fxcast.analysis.scopes import Scopes
from fxcast.errors import printable, unknown, warn
from fxcast.passes.body_contexts import body_contexts
from fxcast.passes.chain_gradients import chain_gradients
from fxcast.passes.check_operands import check_operands
from fxcast.passes.choose_formats import choose_formats
from fxcast.passes.context import Context
from fxcast.passes.copy_overwritten import copy_overwritten
from fxcast.passes.defer_weight_gradients import defer_weight_gradients
from fxcast.passes.drop_self_assignments import drop_self_assignments
from fxcast.passes.fold_rows import fold_rows
from fxcast.passes.hoist_casts import hoist_casts
from fxcast.passes.hoist_weights import hoist_weights
from fxcast.passes.infer_values import infer_values
from fxcast.passes.insert_casts import insert_casts
from fxcast.passes.keep_negative_bases import keep_negative_bases
from fxcast.passes.legalize import legalize
from fxcast.passes.lower import lower
from fxcast.passes.mark_rules import mark_module, mark_rules
from fxcast.passes.open_attention import open_attention
from fxcast.passes.open_modules import open_modules
from fxcast.passes.open_steps import open_steps
from fxcast.passes.out_of_place import out_of_place
from fxcast.passes.own_bodies import own_bodies
from fxcast.passes.plan import plan
from fxcast.passes.read_frozen import with_plain_values
from fxcast.passes.record import describe_plan, record
from fxcast.passes.roll_loops import roll_loops
from fxcast.passes.scale_gradients import scale_gradients
from fxcast.passes.share_casts import share_casts
from fxcast.passes.split_loops import split_loops
from fxcast.passes.track_dual_levels import track_dual_levels
from fxcast.passes.widen_scores import widen_scores
from fxcast.policy import Policy, PolicyOrPath, auto, names, resolve
from fxcast.reporting import coverage, unrolled
from fxcast.reporting.records import GraphRecord, Row, attach_record, record_of
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import fx_graphs, memory

_log = logging.getLogger(__name__)

Pass = Callable[[Graph, Context], None]


PLANNING: list[Pass] = [
    drop_self_assignments,
    open_modules,
    mark_rules,
    open_attention,
    lower,
    roll_loops,
    split_loops,
    infer_values,
    out_of_place,
    copy_overwritten,
    fold_rows,
    own_bodies,
    plan,
    defer_weight_gradients,
]
REWRITING: list[Pass] = [
    insert_casts,
    share_casts,
    widen_scores,
    legalize,
    hoist_casts,
    choose_formats,
    hoist_weights,
    chain_gradients,
    scale_gradients,
    open_steps,
    check_operands,
    track_dual_levels,
    keep_negative_bases,
]


def transform(
    gm: GraphModule,
    example_inputs: Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    policy: PolicyOrPath | None = None,
    **fields: Any,
) -> GraphModule:
    """A mixed-precision version of `gm` that shares its parameters. `gm` is left as it is.

    Args:
        gm: a module from `torch.fx.symbolic_trace`, Dynamo or `torch.export(...).module()`.
        example_inputs: optional. They give a symbolic trace's report its shapes and dtypes.
        policy, fields: a `Policy`, and fields that override it.
    """
    if not isinstance(gm, GraphModule):
        raise TypeError(
            f"transform takes a GraphModule, got {type(gm).__name__}. Use "
            "torch.fx.symbolic_trace(model), torch.export.export(model, args).module() or "
            'torch.compile(model, backend="fxcast")'
        )
    chosen = resolve(policy, fields)
    if earlier := record_of(gm):
        if (policy or fields) and chosen != earlier.policy:
            warn(
                "This module is already transformed, and keeps its policy. Transform the original."
            )
        result = fx_graphs.copy_graph_module(gm)
        result.recompile()
        return result
    chosen = frozen_models.policy_for(gm, chosen, gm.parameters(), fields)
    result = rewrite(gm, _examples_for(gm, example_inputs), chosen, Target.MODULE, Scopes(gm))
    attach_record(result, result.meta["fxcast_record"])
    coverage.warn_of_unmatched(result.meta["fxcast_record"].unmatched_rules, result)
    return result


def _examples_for(gm: GraphModule, given: Any) -> Sequence[Any]:
    if isinstance(given, Policy | str | os.PathLike | torch.dtype):
        raise TypeError(
            f"the second argument of transform is the example inputs, got {given!r:.60}. Give a "
            "policy as policy=..., and a dtype as dtype=..."
        )
    if not isinstance(given, Mapping):
        return [given] if isinstance(given, Tensor) else given or ()
    inputs = [str(node.target) for node in gm.graph.find_nodes(op="placeholder")]
    examples = {name: given[name] for name in itertools.takewhile(given.__contains__, inputs)}
    if others := [key for key in given if key not in examples]:
        warn(
            f"transform ignores the example inputs {others}: the graph takes {inputs}, in that "
            "order. Give a field of the policy as a keyword, and a whole batch as (batch,)."
        )
    return list(examples.values())


def callers_autocast() -> Region | None:
    return next(reversed(autocast.of_caller()), None)


def rewrite(
    gm: GraphModule,
    examples: Sequence[Any],
    policy: Policy,
    target: Target,
    scopes: Scopes,
    region: Region | None = None,
) -> GraphModule:
    """Run every pass on a copy of `gm`, and leave the record in its `meta`."""
    ops.register_flop_counts()
    module = fx_graphs.copy_graph_module(gm)
    mark_module(module)
    exact = any(nodes.value(node) is not None for node in module.graph.nodes)
    tensors = [*examples, *module.parameters(), *module.buffers()]
    if any(isinstance(tensor, FrozenWeight) for tensor in tensors):
        with_plain_values(module)
    policy = frozen_models.policy_for(scopes.root, policy, tensors)
    context = Context(module, auto.settled(policy, tensors), target, scopes, exact, tensors={})
    context.examples = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=False))
    context.trains = target is Target.MODULE or not exact or records_gradients(module.graph)
    context.region = region
    result = _run(context)
    result.policy = policy
    faster = auto.faster_dtype(auto.device_of(tensors))
    if faster and faster != context.policy.dtype and any(map(_is_cast, result.rows)):
        result.faster_dtype = names.of_dtype(faster)
    result.notes += unrolled.notes_on(gm)
    if frozen := frozen_models.mark_of(scopes.root):
        result.notes += frozen.notes
    result.unmatched_rules = list(map(selectors.describe, scopes.unmatched(policy)))
    module.meta["fxcast_record"] = result
    return module


def _is_cast(row: Row) -> bool:
    return row.planned_half and row.reason not in (NOT_FLOAT32, LEFT_TO_AUTOCAST)


def records_gradients(graph: Graph) -> bool:
    traced = [nodes.value(node) for node in graph.nodes if nodes.is_call(node)]
    return any(map(memory.has_history, nodes.tensors_in(traced)))


def _run(context: Context) -> GraphRecord:
    _apply(PLANNING, context)
    with _blamed_on(describe_plan, context):
        rows = describe_plan(context)
    bodies = [_run(body) for body in body_contexts(context)]
    _apply(REWRITING, context)
    context.module.recompile()
    with _blamed_on(record, context):
        result = record(context, rows)
    for body in bodies:
        result.include(body)
    return result


def _apply(passes: list[Pass], context: Context) -> None:
    graph = context.module.graph
    prints_graphs = _is_switched_on("FXCAST_PRINT_GRAPHS")
    for run_pass in passes:
        _find_tensors(context)
        start = time.perf_counter()
        with _blamed_on(run_pass, context):
            run_pass(graph, context)
            graph.lint()
        _log.debug("%s took %.1f ms", run_pass.__name__, 1e3 * (time.perf_counter() - start))
        if prints_graphs:
            code = "\n".join(map(printable, graph.python_code("self").src.strip().split("\n")))
            print(f"# After {run_pass.__name__}\n{code}\n", file=sys.stderr)


def _is_switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower() or "0"
    if value not in ConfigParser.BOOLEAN_STATES:
        raise unknown(f"value of {variable}", value, ConfigParser.BOOLEAN_STATES)
    return ConfigParser.BOOLEAN_STATES[value]


@contextlib.contextmanager
def _blamed_on(step: Callable[..., Any], context: Context) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        node, where = context.current, ""
        if node is not None:
            place, code = nodes.source(node)
            where = f" at node {node.name!r}" + (
                f", from {place} ({printable(code)})" if place else ""
            )
        raise RuntimeError(
            f"fxcast's pass {step.__name__!r} failed{where}: {error!r}. Please report "
            "this; until it is fixed, torch.compiler.disable keeps that code out of the graph"
        ) from error


def _find_tensors(context: Context) -> None:
    attributes = context.module.graph.find_nodes(op="get_attr", sort=False)
    found = {node: nodes.attribute(node) for node in attributes if node not in context.tensors}
    for node, example in (*context.examples.items(), *found.items()):
        if isinstance(example, Tensor):
            context.tensors[node] = example
