"""The report of one call of a model, with the code that Dynamo does not compile."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxcast.analysis.facts import Target
from fxcast.diagnose.closures import parts_of
from fxcast.diagnose.tracing import Traced, as_call, options_in, own_policy, policy_for, tracing
from fxcast.enabled.entries import session_of
from fxcast.enabled.products import as_uncompiled
from fxcast.policy import Policy, PolicyOrPath
from fxcast.reporting import GraphRecord, Report
from fxcast.torch_internals import python_dispatch


def explain(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: PolicyOrPath | None = None,
) -> Report:
    """What the backend would do to `model(*args, **kwargs)`, in the current grad mode.

    The model runs once, in float32, so the share of FLOPs counts each product as often as it ran,
    in a graph or not. Its state, the arguments, the random generators and what Dynamo has compiled
    are left as they were.

    Args:
        model: a module or a function.
        args, kwargs: its arguments. A single tensor, or a dict of keywords, will do for `args`.
        policy: by default, that of a compiled or enabled model, or `Policy()`.
    """
    # Each enabled part is planned under its own policy, so theirs may differ.
    has_enabled = policy is None and any(map(session_of, parts_of(model)))
    chosen = own_policy(model) if has_enabled else policy_for(model, policy)
    call = as_call(args, kwargs)
    default = options_in(model)[0]._replace(policy=chosen)
    records: dict[Traced, GraphRecord] = {}
    flops = collections.defaultdict[Traced, list[int]](list)

    def plan_and_run(graph: Traced, inputs: Sequence[Any]) -> Any:
        if graph not in records:
            own = graph.enabled_with or default
            records[graph] = _plan(graph, inputs, chosen if policy else own.policy, Target.of(own))
        with python_dispatch.counting_flops() as total:
            outputs = graph.original(*inputs)
        flops[graph].append(total())
        return outputs

    with tracing(model) as tracer, tracer.running(call, plan_and_run, sees_all=True):
        # A graph's rows have the sizes of its first call, and later ones may have others.
        runs = [
            sum(each) / each[0] if each[0] else len(each)
            for each in map(flops.get, records)
            if each
        ]
        return Report(records.values(), give_ups=tracer.give_ups, runs=runs)


def _plan(graph: Traced, inputs: Sequence[Any], policy: Policy, target: Target) -> GraphRecord:
    if graph.is_compiled:
        return graph.rewrite(inputs, policy, target=target).meta["fxcast_record"]
    if graph.enabled_with:
        return as_uncompiled(graph.rewrite(inputs, policy).meta["fxcast_record"])
    untouched = graph.rewrite(inputs, dataclasses.replace(policy, kernels=False), half=False)
    return as_uncompiled(untouched.meta["fxcast_record"], reason="not compiled")
