"""What the recurrent ops check before a kernel sees a pointer."""

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fxcast.cells import CELLS
from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Layer
from fxcast.errors import unknown
from fxcast.ops.checks import check_operands, check_rounded, check_shape


def _check_steps(layer: Layer) -> None:
    is_empty = layer.batch_sizes is None and layer.input.shape[0] == 0
    if is_empty is not False and guard_or_false(is_empty):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")


def check_layer(layer: Layer, originals: Tensors | None = None) -> None:
    """`originals` are what the layer's weights were rounded from. Backward has none."""
    kind, input, batch_sizes, state, weights, biases, layers = layer
    if originals is not None and len(originals) != len(weights):
        raise RuntimeError(f"{kind}: each weight needs a rounded copy")
    if kind not in CELLS:
        raise unknown("kind of layer", kind, CELLS)
    if input.dim() != (dimensions := 3 if batch_sizes is None else 2):
        raise RuntimeError(f"{kind}: input must have {dimensions} dimensions, got {input.dim()}")
    if len(state) != (parts := 1 + layer.cell.has_cell_state) or any(s.dim() != 3 for s in state):
        raise RuntimeError(f"{kind}: expected {parts} state tensors of [directions, batch, size]")
    if layers < 1:
        raise RuntimeError(f"{kind}: expected at least one layer, got {layers}")
    directions, projects = layer.directions, layer.projects and layer.cell.has_cell_state
    cells = layers * directions
    if (
        directions not in (1, 2)
        or len(weights) != (2 + projects) * cells
        or len(biases) not in (0, 2 * cells)
        or any(weight.dim() != 2 for weight in originals or ())
    ):
        raise RuntimeError(
            f"{kind}: {len(weights)} weights and {len(biases)} biases do not make "
            f"{'a layer' if layers == 1 else f'{layers} layers'} with {directions} directions"
        )
    check_operands(kind, *layer.tensors())
    if len({weight.dtype for weight in weights}) > 1 or state[0].dtype != state[-1].dtype:
        raise RuntimeError(f"{kind}: the weights must share a dtype, and so must the state")
    shapes = layer.weight_shapes()
    given = shapes if originals is None else [x.shape for x in originals]
    gates, input_size = given[0]
    hidden_size = gates // layer.cell.gates
    output_size = given[2][0] if projects else hidden_size
    if input.shape[-1] != input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, "
            f"got {input.shape[-1]}"
        )
    _check_steps(layer)
    batch = input.shape[1] if batch_sizes is None else state[0].shape[1]
    for part, name, size in zip(
        state, ("hidden", "cell"), (output_size, hidden_size), strict=False
    ):
        check_shape(kind, f"{name} state", part, (cells, batch, size))
    for index, (shape, count) in enumerate(zip(shapes, layer.weight_gates(), strict=True)):
        if originals is not None:
            check_shape(kind, "a weight", originals[index], shape)
        check_rounded(kind, weights[index], shape, count)
    for bias in biases:
        check_shape(kind, "a bias", bias, shapes[0][:1])


def check_lengths(layer: Layer) -> None:
    """What may depend on data, and so cannot be checked when a graph is traced."""
    if (sizes := layer.batch_sizes) is None:
        return _check_steps(layer)
    if sizes.dim() != 1 or sizes.dtype != torch.int64 or not sizes.is_cpu or not len(sizes):
        raise RuntimeError(f"{layer.kind}: batch_sizes must be a 1-D int64 tensor on the CPU")
    counts, rows, batch = sizes.tolist(), layer.input.shape[0], layer.state[0].shape[1]
    if counts != sorted(counts, reverse=True) or counts[-1] < 1 or sum(counts) != rows:
        raise RuntimeError(
            f"{layer.kind}: batch_sizes must be positive, never increase, and add up to the "
            f"{rows} rows of the input. Build the input with pack_padded_sequence"
        )
    if counts[0] != batch:
        shape = layer.state[0].shape
        raise RuntimeError(
            f"Expected hidden size {(shape[0], counts[0], shape[2])}, got {list(shape)}"
        )


def check_gradients(layer: Layer, grads: Tensors) -> None:
    check_layer(layer)
    check_operands(layer.kind, layer.input, *grads)
    for grad, shape in zip(grads, layer.result_shapes(), strict=True):
        check_shape(layer.kind, "a gradient", grad, shape)
