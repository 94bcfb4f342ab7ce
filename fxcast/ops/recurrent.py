"""Cells and whole sequences, named as torch names them and built on `rnn_layer` and `rnn_stack`.

`state` is empty for zeros. Results have the state's dtype, whatever that of `input` and `rounded`.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxcast.kernels.reference.rnn import GATES, Layer, layer_by_layer
from fxcast.ops import dispatch, library, rnn_layer, rnn_stack
from fxcast.torch_internals import aten, dispatcher, fakes

Tensors = Sequence[Tensor]
Run = Callable[[Layer, Tensors, float], list[Tensor]]
"""From a stack, its rounded weights and the dropout between its layers, to its results."""


def state_shapes(kind: str, weight_hh: Tensor, *leading: int) -> list[tuple[int, ...]]:
    gates, output_size = weight_hh.shape
    sizes = (output_size, gates // 4) if kind == "lstm" else (output_size,)
    return [(*leading, size) for size in sizes]


def zero_state(kind: str, weight_hh: Tensor, *leading: int) -> list[Tensor]:
    return [weight_hh.new_zeros(shape) for shape in state_shapes(kind, weight_hh, *leading)]


_zeros = library.primitive(
    "zeros(Tensor like, SymInt[] shape) -> Tensor",
    lambda device, like, shape: like.new_zeros(shape),
    lambda like, shape: like.new_zeros(shape),
)


def _opaque_zero_state(kind: str, weight_hh: Tensor, *leading: int) -> list[Tensor]:
    """For plain zeros Inductor would start a C++ compiler, which can take ten seconds."""
    if (
        not weight_hh.is_cpu
        or not fakes.fake_mode_is_active()
        or dispatcher.in_function_transform()
    ):
        return zero_state(kind, weight_hh, *leading)
    hidden, *cell = state_shapes(kind, weight_hh, *leading)
    first = _zeros(weight_hh.detach(), hidden)
    return [first, *(first if x == hidden else _zeros(weight_hh.detach(), x) for x in cell)]


def _follow_autocast(rounded: Tensors) -> Tensors:
    device = rounded[0].device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return [x.detach().to(dtype) if x.dtype == torch.float32 else x for x in rounded]
    return rounded


def _run_ops(layers: Layer, rounded: Tensors, dropout: float) -> list[Tensor]:
    is_on_cpu = dispatch.package("rnn", layers.input.device.type) == "cpu"
    # cuDNN cannot draw a dropout mask twice, as it must when backward runs forward again.
    if not is_on_cpu and not dropout:
        return rnn_stack.run(layers, rounded)
    run = rnn_layer.run if is_on_cpu else rnn_stack.run
    return layer_by_layer(layers, lambda x, index: run(x, layers.share(rounded, index)), dropout)


def run_cell(
    kind: str,
    input: Tensor,
    state: Tensors,
    weights: Tensors,
    biases: Tensors,
    rounded: Tensors,
    run: Run = _run_ops,
) -> Tensor | tuple[Tensor, ...]:
    for tensor in (input, *state):
        if tensor.dim() not in (1, 2) or tensor.dim() != input.dim():
            raise ValueError(
                f"{kind}_cell: expected input and state to be all 1-D or all 2-D, got "
                f"{[x.dim() for x in (input, *state)]} dimensions"
            )
    leading = (None,) * (3 - input.dim())
    state = state or _opaque_zero_state(kind, weights[1], *input.shape[:-1])
    state, rounded = [part[leading] for part in state], _follow_autocast(rounded)
    _, *state = run(Layer(kind, input[leading], None, state, weights, biases), rounded, 0.0)
    state = [aten.reshape_temporary(part, part.shape[len(leading) :]) for part in state]
    return tuple(state) if kind == "lstm" else state[0]


def _check_state(kind: str, state: Tensors, expected: list[tuple[int, ...]]) -> None:
    for index, (given, wanted) in enumerate(zip(state, expected, strict=False)):
        if given.shape != wanted:
            name = f"hidden[{index}]" if kind == "lstm" else "hidden"
            raise RuntimeError(f"Expected {name} size {wanted}, got {list(given.shape)}")


def run_sequence(
    kind: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    state: Tensors,
    weights: Tensors,
    biases: Tensors,
    rounded: Tensors,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    run: Run = _run_ops,
) -> tuple[Tensor, ...]:
    if input.dim() not in (2, 3):
        raise ValueError(f"{kind}: Expected input to be 2D or 3D, got {input.dim()}D instead")
    directions, rounded = 1 + bidirectional, _follow_autocast(rounded)
    unbatched = batch_sizes is None and input.dim() == 2
    transposed = batch_first and input.dim() == 3
    if unbatched:
        input, state = input.unsqueeze(1), [part.unsqueeze(1) for part in state]
    elif transposed:
        input = input.transpose(0, 1)
    if batch_sizes is None:
        batch = input.shape[1]
    else:
        batch = state[0].shape[1] if state else int(batch_sizes[0])
    _check_state(kind, state, state_shapes(kind, weights[1], layers * directions, batch))
    state = state or _opaque_zero_state(kind, weights[1], layers * directions, batch)
    layer = Layer(kind, input, batch_sizes, state, weights, biases, layers)
    input, *state = run(layer, rounded, dropout if train else 0.0)
    if unbatched:
        return tuple(result.squeeze(1) for result in (input, *state))
    return (input.transpose(0, 1) if transposed else input, *state)


_PARAMETERS = "Tensor[] state, Tensor[] weights, Tensor[] biases, Tensor[] rounded"

CELLS = {
    kind: library.composite(
        f"{kind}_cell(Tensor input, {_PARAMETERS}) -> "
        + ("(Tensor, Tensor)" if kind == "lstm" else "Tensor"),
        functools.partial(run_cell, kind),
    )
    for kind in GATES
}

SEQUENCES = {
    kind: library.composite(
        f"{kind}(Tensor input, Tensor? batch_sizes, {_PARAMETERS}, int layers, float dropout, "
        "bool train, bool bidirectional, bool batch_first) -> "
        + ("(Tensor, Tensor, Tensor)" if kind == "lstm" else "(Tensor, Tensor)"),
        functools.partial(run_sequence, kind),
    )
    for kind in GATES
}


def split_parameters(
    parameters: Tensors, has_biases: bool, layers: int, bidirectional: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """The weights and the biases in the flat list that `torch.lstm` and its kin take."""
    group = len(parameters) // (layers * (2 if bidirectional else 1))
    weights, biases = [], []
    for index, parameter in enumerate(parameters):
        if has_biases and index % group in (2, 3):
            biases.append(parameter)
        else:
            weights.append(parameter)
    return weights, biases
