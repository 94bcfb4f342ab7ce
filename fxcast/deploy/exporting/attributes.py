"""A state in a plain attribute, which an exported program does not carry from call to call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.errors import warn
from fxcast.torch_internals.exporting import AttributesRead


def _attributes(model: torch.nn.Module) -> dict[str, Any]:
    return {
        f"{owner}.{name}".lstrip("."): value
        for owner, module in model.named_modules()
        for name, value in vars(module).items()
    }


def _tensor_attributes(model: torch.nn.Module) -> dict[str, Tensor]:
    """Those that are neither parameters nor buffers, also in a tuple or a list."""
    return {
        path + f"[{index}]" * isinstance(value, tuple | list): tensor
        for path, value in _attributes(model).items()
        for index, tensor in enumerate(nodes.tensors_in(value))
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
        self._model, self._tensors = model, _tensor_attributes(model)
        self._paths = set(_attributes(model))

    def warn_of_lost_state(
        self, graph: Graph, inputs: Sequence[Any], made: Mapping[int, Node], read: AttributesRead
    ) -> None:
        """`made` has the graph's outputs, by the `id` of what the model got for each."""
        given, computed = set(map(id, inputs)), _computed_from_tensors(graph)

        def is_state(path: str, new: Tensor) -> bool:
            if path in self._tensors:
                return id(self._tensors[path]) in given
            path = path.partition("[")[0]
            names = read.present if path in self._paths else read.absent
            return path.rpartition(".")[2] in names and made[id(new)] in computed

        now = _tensor_attributes(self._model)
        if lost := [path for path, new in now.items() if id(new) in made and is_state(path, new)]:
            warn(
                f"The model replaces {', '.join(lost)}, but each call of the program starts from "
                "the present value. Register a state as a buffer, or pass it in and out."
            )
