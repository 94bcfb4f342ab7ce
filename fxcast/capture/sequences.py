"""What Dynamo traces in place of `nn.LSTM`, `nn.GRU`, `nn.RNN` and the functions behind them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from fxcast.cells import CELLS
from fxcast.cells.call import split_parameters
from fxcast.cells.cell import Cell
from fxcast.ops import packed_sequence


def _run_padded(
    kind: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    weights, biases = split_parameters(params, has_biases, num_layers, bidirectional)
    return getattr(torch.ops.fxcast, kind).default(
        input,
        batch_sizes,
        [hx] if isinstance(hx, Tensor) else list(hx),
        weights,
        biases,
        weights,
        guard_scalar(num_layers),
        float(guard_scalar(dropout)),
        bool(train),
        bool(bidirectional),
        bool(batch_first),
    )


def _run_packed(
    kind: str, data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    return _run_padded(kind, data, *args, **kwargs, batch_first=False, batch_sizes=batch_sizes)  # type: ignore[misc]


def run(kind: str, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, which have an overload for packed input."""
    is_packed = "batch_sizes" in kwargs or (
        len(args) > 1 and isinstance(args[1], Tensor) and args[1].dtype == torch.int64
    )
    return (_run_packed if is_packed else _run_padded)(kind, *args, **kwargs)  # type: ignore[operator]


def step(
    op: str,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    """For CUDA, where torch's fused cells cannot be traced at every size, or without biases."""
    if (b_ih is None) != (b_hh is None):
        return getattr(torch.ops.aten, op).default(input, hx, w_ih, w_hh, b_ih, b_hh)
    weights, biases = [w_ih, w_hh], [] if b_ih is None else [b_ih, b_hh]
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    return getattr(torch.ops.fxcast, op).default(input, state, weights, biases, weights)


def _read(module: nn.RNNBase, name: str) -> Any:
    """As often as torch does, since a parametrization may draw numbers or advance its buffers.

    Dynamo would answer `hasattr` by running it on the real module, too.
    """
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name, None)
    getattr(module, name)
    return getattr(module, name)


def _current_weights(module: nn.RNNBase) -> list[Any]:
    """What `_flat_weights` would hold once refreshed. Checkpoint refuses the write itself."""
    names, flat = module._flat_weights_names, module._flat_weights
    computed = [name for name in names if parametrize.is_parametrized(module, name)]
    if computed:
        _read(module, computed[0])  # torch finds that it has changed, and starts again.
        return [_read(module, name) for name in names]
    named = [_read(module, name) for name in names]
    if all(map(operator.is_, named, flat)):
        # Dynamo would guard on what a reference leads to. After weight dropout that is garbage.
        return flat
    for weight, seen in zip(named, module._flat_weight_refs, strict=True):
        if weight is not None and seen is not None and seen() is not weight:
            return named
    return flat


def update_flat_weights(self: nn.RNNBase) -> None:
    weights = _current_weights(self)
    if weights is not self._flat_weights:
        self._flat_weights = weights


def flatten_parameters(self: nn.RNNBase) -> None:
    """The ops take weights wherever they lie."""


def _cell_of(module: nn.RNNBase) -> Cell:
    return CELLS[module.mode.lower()]


def _as_parts(module: nn.RNNBase, hx: Any) -> list[Tensor]:
    if not _cell_of(module).has_cell_state:
        return [hx]
    if isinstance(hx, Tensor) or len(hx) != 2:
        raise RuntimeError("lstm expects two hidden states, as a tuple (hidden, cell)")
    return [hx[0], hx[1]]


def _first_state(module: nn.RNNBase, input: Tensor, hx: Any, *batch: int) -> list[Tensor]:
    if hx is not None:
        for part in (parts := _as_parts(module, hx)):
            if part.dtype != input.dtype and not torch._C._is_any_autocast_enabled():
                raise RuntimeError(
                    "Input and hidden tensors must have the same dtype, but got "
                    f"{input.dtype} and {part.dtype}"
                )
        return parts
    layers, size = module.num_layers * (2 if module.bidirectional else 1), module.hidden_size
    sizes = [module.proj_size or size, size] if _cell_of(module).has_cell_state else [size]
    return [input.new_zeros(layers, *batch, size) for size in sizes]


def _check_arguments(module: nn.RNNBase, input: Tensor, hx: Any) -> None:
    """Raise what the module's own forward raises for an input that is not packed."""
    rank = input.dim()
    if rank not in (2, 3):
        name = "RNN" if isinstance(module, nn.RNN) else module.mode
        got = f"{rank}D tensor" if name == "RNN" else f"{rank}D"
        raise ValueError(f"{name}: Expected input to be 2D or 3D, got {got} instead")
    parts = [] if hx is None else _as_parts(module, hx)
    if any(part.dim() != rank for part in parts):
        found = ", ".join([f"{part.dim()}-D" for part in parts])
        names, got = ("hx", f"{found} tensor")
        if _cell_of(module).has_cell_state:
            names, got = ("hx and cx", f"({found}) tensors")
        raise RuntimeError(
            f"For {'batched' if rank == 3 else 'unbatched'} {rank}-D input, {names} should also "
            f"be {rank}-D but got {got}"
        )
    if rank == 2:
        input = input.unsqueeze(0 if module.batch_first else 1)
        parts = [part.unsqueeze(1) for part in parts]
    if hx is None:
        module.check_input(input, None)
    else:
        module.check_forward_args(input, _cell_of(module).as_state(parts), None)


def forward(self: nn.RNNBase, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
    kind, weights = self.mode.lower(), _current_weights(self)
    options = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
    if not isinstance(input, PackedSequence):
        _check_arguments(self, input, hx)
        batch = () if input.dim() == 2 else (input.shape[0 if self.batch_first else 1],)
        first = _first_state(self, input, hx, *batch)
        output, *last = _run_padded(kind, input, first, weights, *options, self.batch_first)
        return output, _cell_of(self).as_state(last)

    self.check_input(input.data, input.batch_sizes)
    if hx is None:
        first = _first_state(self, input.data, None, packed_sequence.batch_of(input))
    else:
        first = _first_state(self, input.data, self.permute_hidden(hx, input.sorted_indices))
    output, *last = _run_packed(kind, input.data, input.batch_sizes, first, weights, *options)
    state = self.permute_hidden(_cell_of(self).as_state(last), input.unsorted_indices)
    return packed_sequence.with_data(input, output), state
