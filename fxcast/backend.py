"""The torch.compile backend: options to a policy, the passes, then the compiler."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxcast import capture, compilers, pipeline, reporting
from fxcast.analysis import frozen_models, selectors
from fxcast.analysis.autocast import Region
from fxcast.analysis.facts import Target
from fxcast.analysis.scopes import Scopes
from fxcast.capture import given_layers
from fxcast.errors import warn
from fxcast.ops.routes import tuning
from fxcast.passes.lift_copies import lift_copies
from fxcast.passes.lower_loops import lower_loops
from fxcast.passes.read_frozen import read_frozen
from fxcast.policy import auto
from fxcast.policy.options import Options, as_of_now, parse
from fxcast.reporting import coverage, records
from fxcast.torch_internals import (
    backends,
    compile_calls,
    compiled_autograd,
    compiled_backward,
    frames,
    fx_graphs,
    guards,
    patches,
    subclasses,
)


def fxcast(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    reach: int | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxcast")` calls for each graph.

    torch's `name`, and the `reach` of the policy's rules, only keep two calls' graphs apart.
    """
    chosen, scopes = parse(options, mode), Scopes(*frames.running_modules())
    region = pipeline.callers_autocast()
    return compile_graph(gm, example_inputs, chosen, scopes, region, options or ())


def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    chosen: Options,
    scopes: Scopes,
    region: Region | None,
    keywords: Container[str] = (),
) -> Callable[..., Any]:
    policy = frozen_models.policy_for(scopes.root, chosen.policy, example_inputs, keywords)
    policy, notes = auto.settled(policy, example_inputs), []
    is_negated = any(isinstance(x, torch.Tensor) and x.is_neg() for x in example_inputs)
    if is_negated and chosen.compiler == "inductor":
        chosen = chosen._replace(compiler="aot_eager")
        notes.append(
            "A graph runs on aot_eager, because Inductor would drop the sign of a lazily negated "
            "input, such as z.conj().imag. Pass x.resolve_neg() to keep Inductor."
        )
    compiler = compilers.chosen_by(chosen)
    uses_cuda_graphs = chosen.compiler == "cudagraphs" or compilers.is_set(
        "triton.cudagraphs", chosen
    )
    if policy.weight_cache != "off" and uses_cuda_graphs:
        policy = dataclasses.replace(policy, weight_cache="off")
        notes.append("No weight is cached: a CUDA graph would copy it on every replay.")
    module = pipeline.rewrite(gm, example_inputs, policy, Target.of(chosen), scopes, region)
    # Taken out, because the module's attributes are part of Inductor's cache key.
    record = module.meta.pop("fxcast_record")
    record.notes += notes
    compiler = read_frozen(subclasses.without_labels(compiler), module, example_inputs)
    lower_loops(module, record, compilers.step_settings(chosen))
    compiled = lift_copies(compiler, module, example_inputs, policy)
    if pipeline.records_gradients(gm.graph):
        compiled = compiled_backward.warning_of_second_derivatives(compiled)
    if compilers.is_set("max_autotune", chosen):
        compiled = tuning.requested_in(compiled)
    fx_graphs.forget_arguments(module)
    if chosen.verbose:
        print(reporting.Report([record]), end="\n\n")
    given = given_layers.parameters(gm, scopes)
    if selectors.rules_of(policy) and scopes.root is not None:
        given_layers.keep_apart(given, given_layers.Treatments(scopes.root, policy))
    record.model = coverage.note_graph(gm, example_inputs, scopes, given.values())
    if record.unmatched_rules:
        is_whole = frames.is_whole_call(gm, scopes.root)
        hopeless = (rule for rule in scopes.unmatched(policy) if scopes.is_hopeless(rule, is_whole))
        coverage.warn_of_unmatched(map(selectors.describe, hopeless), scopes.root)
    records.compiled_graphs.append(record)
    hear_of_resets()
    return compiled


def _fixed_keywords(keywords: dict[str, Any], compiled: Any) -> dict[str, Any]:
    if isinstance(model := getattr(compiled, "__self__", compiled), torch.nn.Module):
        records.restore_records(model)
    if not isinstance(keywords.get("options"), dict):
        return {}
    fixed: dict[str, Any] = {"options": as_of_now(keywords["options"])}
    if isinstance(model, torch.nn.Module):
        with contextlib.suppress(OSError, TypeError, ValueError):  # The first graph raises it.
            policy = parse(fixed["options"]).policy
            # After a graph break, Dynamo would reuse a block's graph from another model.
            if selectors.rules_of(policy) and (reach := Scopes(model).reach(policy)):
                fixed["reach"] = hash(reach)
    return fixed


def hear_of_resets() -> None:
    patches.install(_RESETS)


def _gave_up(give_up: records.GiveUp) -> None:
    hear_of_resets()
    records.give_ups[give_up] = None
    topic = "calls given up" if give_up.is_one_call else "give-ups"
    if coverage.is_news(topic, frames.running_modules()[0]):
        warn(f"{give_up} fxcast.report() lists any others.")


def _reset() -> None:
    records.forget()
    coverage.forget()
    _RESETS.remove()


_RESETS = backends.resetting(fxcast)
fxcast.reset = _reset  # type: ignore[attr-defined]
fxcast.gave_up = _gave_up  # type: ignore[attr-defined]
capture.install(fxcast)
patches.install(
    guards.PATCH, compiled_autograd.PATCH, compile_calls.rewriting_keywords(_fixed_keywords)
)
