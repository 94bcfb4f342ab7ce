"""`export`: a program with the casts in it and half weights.

`tracing` gets the model's graph, and the passes rewrite it as for any compiler. `weights` finds
what can be stored in half, `lowering` leaves only calls that a program can hold, and `program` has
`torch.export` trace the result. `onnx` and `reminders` serve those who call torch's exporters.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxcast import pipeline
from fxcast.analysis import frozen_models
from fxcast.analysis.facts import Target
from fxcast.analysis.scopes import Scopes
from fxcast.deploy import frozen_modules
from fxcast.deploy.exporting import lowering, onnx, program, reminders, tracing, weights
from fxcast.deploy.exporting.request import Request
from fxcast.diagnose.tracing import as_call, policy_for, settled_for
from fxcast.errors import warn
from fxcast.policy import Policy, PolicyOrPath, resolve
from fxcast.reporting import coverage, records
from fxcast.torch_internals import exporting, imports, patches


def export(
    model: nn.Module,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    policy: PolicyOrPath | None = None,
    **fields: Any,
) -> ExportedProgram:
    """A mixed-precision program for inference, with half weights. `model` is left as it is.

    Args:
        model: a module. One that is compiled, enabled, frozen or transformed brings its policy.
        args, kwargs: example arguments.
        dynamic_shapes: as for `torch.export.export`.
        policy, fields: a `Policy`, and fields that override it. With `kernels=False` the program
            holds only torch's ops.
    """
    from fxcast.backend import hear_of_resets
    from fxcast.torch_internals.isolation import one_at_a_time

    request = Request.of(model, as_call(args, kwargs), dynamic_shapes)
    root = request.model
    earlier = records.record_of(root) if isinstance(root, GraphModule) else None
    if earlier:
        chosen = _policy_of_transformed(earlier.policy, resolve(policy or earlier.policy, fields))
    else:
        chosen = resolve(policy_for(model, policy), fields)
    chosen = frozen_models.policy_for(root, chosen, root.parameters(), fields)
    chosen = settled_for(root, chosen, [request.call])
    rows: dict[ExportedProgram, Any] = {}

    def attempt(request: Request) -> ExportedProgram:
        if earlier:
            return _finish(request, tracing.by_export(request), chosen, were_frozen)
        return request.attempt(functools.partial(_export, request, chosen, were_frozen, rows))

    with one_at_a_time, torch.inference_mode(False), frozen_modules.thawed(root) as were_frozen:
        result = request.on_either_example(attempt)
    if result in rows:
        records.compiled_graphs.append(rows[result])
        hear_of_resets()
    request.warn_of_refusals(result)
    return result


def _policy_of_transformed(own: Policy, given: Policy) -> Policy:
    """Its casts are in its graph. Only its kernels can still be taken out."""
    chosen = dataclasses.replace(own, kernels=given.kernels)
    if chosen != given:
        warn("This module is already transformed, and keeps its policy. Export the original.")
    return chosen


def _export(
    request: Request,
    policy: Policy,
    were_frozen: Collection[Tensor],
    rows: dict[ExportedProgram, Any],
    keeps_ones: bool,
) -> ExportedProgram:
    """`rows` gets the program's record: of several attempts, only one is reported."""
    model, traced = request.model, tracing.trace(request, keeps_ones)
    weights.protect_large(traced, model, policy.dtype)
    uncached = dataclasses.replace(policy, weight_cache="off")
    traced.module = pipeline.rewrite(
        traced.module, traced.examples, uncached, Target.EXPORT, Scopes(model, model)
    )
    record = traced.module.meta.pop("fxcast_record")
    coverage.warn_of_unmatched(record.unmatched_rules, model)
    result = _finish(request, traced, policy, were_frozen)
    rows[result] = record
    return result


def _finish(
    request: Request, traced: tracing.Traced, policy: Policy, were_frozen: Collection[Tensor]
) -> ExportedProgram:
    halved = weights.choose(traced, request.model, policy.dtype, were_frozen)
    lowering.lower(traced.module, policy.kernels)
    return program.build(request, traced, dict.fromkeys(halved, policy.dtype))


def install() -> None:
    imports.after_import(exporting.EXPORTER, lambda: patches.install(reminders.PATCH))
    imports.after_import(exporting.ONNX_EXPORTER, onnx.install)
    imports.after_import("torch.onnx", reminders.tell_older_onnx_exporter)
