"""LSTMs, GRUs and RNNs as scans in float32, over weights that may be stored in half.

torch's own `lstm` and its kin would be simpler, but AOTInductor and `torch.onnx` unroll them, and
so fix the length in silence. A scan serves everywhere. Each layer's operands and results are
marked, so that a runtime's own op can still take its place.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, traceback

from fxcast.cells import CELLS
from fxcast.cells.call import Call
from fxcast.cells.layer import Layer, layer_by_layer
from fxcast.kernels.reference import wide_dtype, widen
from fxcast.ops import recurrent
from fxcast.ops.portable import packing
from fxcast.torch_internals import exporting

Tensors = Sequence[Tensor]
Run = Callable[[Layer, Tensor | None], Tensors]
"""From one padded layer, and the lengths of its sequences if they differ, to its wide results."""

_MARK = "recurrent_layer"


class Marked(NamedTuple):
    """A layer in a graph, whose values are nodes."""

    layer: Layer
    lengths: Node | None
    results: dict[int, Node]
    """Those that the graph uses."""


def _advance(kind: str, from_input: Tensor, state: Tensors, own: Tensors) -> list[Tensor]:
    """`own` is `weight_hh`, then `bias_hh` and `weight_hr` if there are such."""
    bias = next((x for x in own if x.dim() == 1), None)
    hidden, *cell = CELLS[kind].step(from_input, F.linear(state[0], own[0], bias), state)
    projects = len(own) > 1 and own[-1].dim() == 2
    return [F.linear(hidden, own[-1]) if projects else hidden, *cell]


def _step(kind: str, is_masked: bool, *args: Tensor) -> list[Tensor]:
    count = 1 + CELLS[kind].has_cell_state
    state, (from_input, *own) = args[:count], args[count:]
    new = _advance(kind, from_input, state, own[is_masked:])
    if is_masked:
        new = [torch.where(own[0], *pair) for pair in zip(new, state, strict=True)]
    return [*new, new[0]]


def _direction(layer: Layer, direction: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The input's product for all steps, the first state, and what each step reads."""
    count = len(layer.weights) // layer.directions
    weight_ih, weight_hh, *projection = layer.weights[direction * count : (direction + 1) * count]
    biases = layer.biases[2 * direction : 2 * direction + 2]
    from_input = F.linear(layer.input, weight_ih, *biases[:1])
    state = [part[direction] for part in layer.state]
    return from_input, state, [weight_hh, *biases[1:], *projection]


def _scan_direction(layer: Layer, direction: int, masks: Tensors) -> list[Tensor]:
    from_input, state, own = _direction(layer, direction)
    rows = [x.flip(0) if direction else x for x in (from_input, *masks)]
    step = functools.partial(_step, layer.kind, bool(masks))
    *state, output = exporting.scan(step, state, rows, own)
    return [output.flip(0) if direction else output, *state]


def _marked_copies(kind: str, field: str, tensors: Tensors) -> list[Tensor]:
    copies = []
    for index, x in enumerate(tensors):
        with traceback.preserve_node_meta(), traceback.annotate({}):
            # `annotate` would write the mark into the dict of a node that is being traced again.
            meta = traceback.get_current_meta()
            meta["custom"] = {**meta["custom"], _MARK: f"{kind} {field} {index}"}
            copies.append(x.to(wide_dtype(x) if x.is_floating_point() else x.dtype, copy=True))
    return copies


def by_scan(layer: Layer, lengths: Tensor | None) -> Tensors:
    copies, masks = functools.partial(_marked_copies, layer.kind), []
    layer = layer._replace(
        input=copies("input", [layer.input])[0],
        state=copies("state", layer.state),
        weights=copies("weights", layer.weights),
        biases=copies("biases", layer.biases),
    )
    if lengths is not None:
        steps = torch.arange(layer.input.shape[0], device="cpu")[:, None]
        masks = [(steps < copies("lengths", [lengths])[0])[:, :, None].to(layer.input.device)]
    runs = (_scan_direction(layer, direction, masks) for direction in range(layer.directions))
    outputs, *state = zip(*runs, strict=True)
    return copies("results", [torch.cat(outputs, -1), *map(torch.stack, state)])


def marked_in(graph: Graph) -> Iterator[Marked]:
    """The layers that `by_scan` has left in a graph."""
    found: list[tuple[str, dict[str, dict[int, Node]]]] = []
    for node in graph.nodes:
        mark = node.meta.get("custom", {}).get(_MARK)
        if mark and isinstance(node.meta.get("val"), Tensor):
            kind, field, index = mark.split()
            if field == "input":
                found.append((kind, {}))
            found[-1][1].setdefault(field, {})[int(index)] = node
    for kind, fields in found:
        input, state, weights, biases, lengths = (
            [node.all_input_nodes[0] for node in fields.get(name, {}).values()]
            for name in ("input", "state", "weights", "biases", "lengths")
        )
        layer = Layer(kind, input[0], None, state, weights, biases)  # type: ignore[arg-type]
        yield Marked(layer, lengths[0] if lengths else None, fields.get("results", {}))


def _run_stack(run_layer: Run, stack: Layer, rounded: Tensors, dropout: float) -> list[Tensor]:
    input, sizes, lengths = stack.input, stack.batch_sizes, None
    if sizes is not None:
        input, lengths = packing.pad(input, sizes, False, 0.0, stack.steps, stack.state[0].shape[1])
    padded = stack._replace(input=input, batch_sizes=None, weights=rounded)
    output, *state = layer_by_layer(padded, lambda layer, _: run_layer(layer, lengths), dropout)
    if sizes is not None:
        output = packing.packed_rows(output, sizes, stack.input.shape[0])
    return [result.to(stack.state[0].dtype) for result in (output, *state)]


def _run_step(layer: Layer, rounded: Tensors, dropout: float) -> list[Tensor]:
    operands = layer._replace(weights=rounded).tensors()
    from_input, state, own = _direction(layer.with_tensors(list(map(widen, operands))), 0)
    new = [
        x[None].to(layer.state[0].dtype) for x in _advance(layer.kind, from_input[0], state, own)
    ]
    return [new[0], *new]


def with_state(call: Call, dtype: torch.dtype) -> Call:
    """With zeros in `dtype` for a missing state, which the ops would make like the weights."""
    if call.state:
        return call
    if call.is_step:
        leading = call.input.shape[:-1]
    elif call.batch_sizes is not None:
        leading = (call.layers * call.directions, call.batch_sizes[0].item())
    else:
        batch = [call.steps_first().shape[1]] if call.input.dim() == 3 else []
        leading = (call.layers * call.directions, *batch)
    shapes = call.cell.state_shapes(call.weights[1], *leading)
    return call._replace(state=[call.input.new_zeros(shape, dtype=dtype) for shape in shapes])


def run(run_layer: Run, op: str, *args: Any) -> Any:
    """A call of one of the recurrent ops."""
    call = Call.of(op, args)
    stack = _run_step if call.is_step else functools.partial(_run_stack, run_layer)
    return recurrent.run_call(op, *with_state(call, call.weights[1].dtype).args, run=stack)
