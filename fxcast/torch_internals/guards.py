"""Guard a `Wrapper` without calling Python.

Dynamo calls `__tensor_flatten__` twice for each wrapper subclass, in every call of a graph.
"""

from collections.abc import Callable
from typing import Any

from fxcast.torch_internals import backends, patches
from fxcast.torch_internals.python_dispatch import Wrapper


def _guard_notes(guards: Any, sources: list[Any]) -> None:
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import AttrSource, SubclassAttrListSource

    slow = {(x, GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH) for x in sources}
    slow |= {(SubclassAttrListSource(x), GuardBuilder.EQUALS_MATCH) for x in sources}
    for guard in [x for x in guards if (x.originating_source, x.create_fn) in slow]:
        guards.inner.discard(guard)
    for source in sources:
        guards.add(AttrSource(source, "notes").make_guard(GuardBuilder.EQUALS_MATCH))


def _compile(original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
    sources = [x.source for x in output.graphargs if isinstance(x.fake_tensor, Wrapper)]
    if sources and backends.is_ours(output.compiler_fn):
        _guard_notes(output.guards, sources)
    return original(output, *args, **kwargs)


PATCH = patches.wrapping(
    "Dynamo: guard frozen weights in C++",
    "each frozen weight adds a few microseconds to a call",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    _compile,
    [
        "torch._dynamo.guards:GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH",
        "torch._dynamo.source:SubclassAttrListSource",
    ],
)
