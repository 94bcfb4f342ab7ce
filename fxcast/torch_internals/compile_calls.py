"""Let a backend see each call of `torch.compile`, before anything is compiled for it.

torch keeps the caller's own `options`, and reuses a graph for any call whose options are equal to
those at that time. A dict that was edited since, or the path of a rewritten file, is always equal.
"""

from collections.abc import Callable
from typing import Any

from fxcast.torch_internals import backends, patches

Keywords = dict[str, Any]


def rewriting_keywords(rewrite: Callable[[Keywords, Any], Keywords]) -> patches.Patch:
    """`rewrite` gives new values for the backend's keywords. It may be asked more than once."""

    def apply(original: Callable[..., Any], context: Any, compiled: Any) -> Any:
        if holder := backends.keyword_holder(context.callback):
            # In place, because the layers around it share the dict.
            holder.kwargs.update(rewrite(holder.kwargs, compiled))
        return original(context, compiled)

    return patches.wrapping(
        "Dynamo: fix the options of torch.compile",
        "a graph may be reused after its options or its policy file have changed",
        "torch._dynamo.eval_frame:_TorchDynamoContext.__call__",
        apply,
    )
