"""A state in a plain attribute, which an exported program does not carry from call to call."""

from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.errors import warn

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class _Held(NamedTuple):
    tensor: Tensor
    attribute: tuple[int, str]
    """Its module's `id`, and the name there."""
    is_in_dict: bool


def _tensors_by_key(value: Any, around: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield "", value
    elif isinstance(value, dict | tuple | list | deque) and id(value) not in around:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            for inner, tensor in _tensors_by_key(item, (*around, id(value))):
                yield f"[{key!r}]{inner}", tensor


def _tensor_attributes(model: torch.nn.Module) -> dict[str, _Held]:
    """Those that are neither parameters nor buffers, also in a container, by their paths."""
    return {
        f"{owner}.{name}{key}".lstrip("."): _Held(leaf, (id(module), name), isinstance(value, dict))
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
        for key, leaf in _tensors_by_key(value)
    }


def _computed_from_tensors(graph: Graph) -> set[Node]:
    """Unlike a table that is built from sizes on the first call."""
    found = {x for x in graph.find_nodes(op="placeholder") if isinstance(nodes.value(x), Tensor)}
    for node in graph.nodes:
        if [*nodes.tensors_in(nodes.value(node))] and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


class Attributes:
    """A model's, before it is traced."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self._before = model, _tensor_attributes(model)

    def warn_of_lost_state(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        made: Mapping[int, Node],
        read: Container[tuple[int, str]],
    ) -> None:
        """`made` has the graph's outputs, by the `id` of what the model got for each."""
        given, computed = set(map(id, inputs)), _computed_from_tensors(graph)
        now = _tensor_attributes(self._model)
        # Not by path: a delay line reads its first item, and gets a new last one.
        displaced = {
            old.attribute
            for path, old in self._before.items()
            if id(old.tensor) in given and (path not in now or now[path].tensor is not old.tensor)
        }

        def is_state(path: str, new: _Held) -> bool:
            if path in self._before:
                return new.attribute in displaced
            # To add an item reads its container, and hooks often log to a dict.
            is_read = new.attribute in read and not new.is_in_dict
            return is_read and made[id(new.tensor)] in computed

        if lost := [path for path, x in now.items() if id(x.tensor) in made and is_state(path, x)]:
            warn(
                f"The model sets {', '.join(lost)}, but each call of the program starts from "
                "the present value. If that is a state, register it as a buffer, or pass it in "
                "and out."
            )
