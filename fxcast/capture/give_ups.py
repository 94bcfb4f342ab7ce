"""Tell fxcast's backend of each frame that Dynamo gives up on, since Dynamo itself does not."""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fxcast.errors import is_library_file
from fxcast.reporting.records import GiveUp
from fxcast.torch_internals import backends, patches


def _describe(code: CodeType, error: Exception) -> GiveUp:
    kind = str(getattr(error, "gb_type", "") or type(error).__name__)
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    if "recompile limit" in cause.lower() or "RecompileLimit" in kind:
        limit = torch._dynamo.config.recompile_limit
        reason = f"it reached the recompile limit of {limit}"
        way_out = (
            "remove the cause, which TORCH_LOGS=recompiles shows, or raise "
            "torch._dynamo.config.recompile_limit"
        )
    else:
        place = " in a loop" if "loop" in kind and "loop" not in cause else ""
        reason = f"it cannot resume from a graph break{place} ({cause})"
        way_out = "remove the break, which TORCH_LOGS=graph_breaks shows"
    # torch's modules have no frames of their own, and share that of a wrapper.
    is_wrapper = is_library_file(code.co_filename)
    function = "a torch.nn module" if is_wrapper else getattr(code, "co_qualname", code.co_name)
    return GiveUp(function, f"{code.co_filename}:{code.co_firstlineno}", reason, way_out)


def _may_compute(frame: Any) -> bool:
    """Dynamo also gives up on generator expressions, loggers and the like, which lose nothing."""
    values = tree_leaves(list(frame.f_locals.values()))
    return any(isinstance(value, torch.Tensor | torch.nn.Module) for value in values)


def _convert(
    convert: Callable[..., Any], converter: Any, frame: Any, *rest: Any, **options: Any
) -> Any:
    try:
        return convert(converter, frame, *rest, **options)
    except Exception as error:
        exc, listener = torch._dynamo.exc, backends.listener_of(converter, "gave_up")
        is_soft = isinstance(error, exc.Unsupported | exc.UserError)
        is_raised = converter._one_graph or converter._box.error_on_graph_break
        is_given_up = not is_raised and (is_soft or torch._dynamo.config.suppress_errors)
        if listener and is_given_up and _may_compute(frame):
            listener(_describe(frame.f_code, error))
        raise


PATCH = patches.wrapping(
    "Dynamo: hear of frames given up",
    "the report misses the frames that Dynamo gives up on",
    "torch._dynamo.convert_frame:ConvertFrameAssert.__call__",
    _convert,
    ["torch._dynamo.exc:UserError", "torch._dynamo.convert_frame:ConvertFrameBox"],
)
