"""`fxcast::pack` and `fxcast::pad`: packing that a compiler can trace.

Primitives only work out where the packed rows lie. Moving the rows is plain indexing, which brings
its own gradients and fuses with its neighbours.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fxcast.ops import library
from fxcast.torch_internals import aten, fakes

Indices = tuple[Tensor, Tensor, Tensor]


def _locate(batch_sizes: Tensor, rows: int, steps: int, batch: int) -> Indices:
    step = torch.repeat_interleave(batch_sizes, output_size=rows)
    sequence = torch.arange(rows, device="cpu") - (batch_sizes.cumsum(0) - batch_sizes)[step]
    return step, sequence, (torch.arange(batch, device="cpu")[:, None] < batch_sizes).sum(1)


def _check_and_locate(
    device: str, batch_sizes: Tensor, rows: int, steps: int, batch: int
) -> Indices:
    counts = batch_sizes.tolist()
    if steps < len(counts):
        raise ValueError(
            "Expected total_length to be at least the length of the longest sequence in input, "
            f"but got total_length={steps} and max sequence length being {len(counts)}"
        )
    if counts != sorted(counts, reverse=True) or sum(counts) != rows or counts[0] != batch:
        raise RuntimeError(
            f"batch_sizes must start at {batch}, never increase, and add up to the {rows} rows of "
            "the data. Build the PackedSequence with pack_padded_sequence"
        )
    return _locate(batch_sizes, rows, steps, batch)


locate_rows = library.primitive(
    "locate_rows(Tensor batch_sizes, SymInt rows, SymInt steps, SymInt batch) "
    "-> (Tensor, Tensor, Tensor)",
    _check_and_locate,
    lambda sizes, rows, steps, batch: tuple(sizes.new_empty(n) for n in (rows, rows, batch)),
    reads_host_data=True,
)
"""The step and the sequence of each packed row, and the length of each sequence."""


def _check_and_order(device: str, lengths: Tensor, steps: int, batch: int, _: Tensor) -> Indices:
    # Packing the positions themselves leaves the checks and their messages to torch.
    positions = torch.arange(steps * batch, device="cpu").view(steps, batch)
    positions, batch_sizes = aten.pack_padded(positions, lengths, False)
    if len(batch_sizes) > steps:
        raise RuntimeError(
            f"pack_padded_sequence: got a length of {len(batch_sizes)}, but the input has only "
            f"{steps} steps. Check `lengths` and `batch_first`"
        )
    return positions // batch, positions % batch, batch_sizes


def _allocate_order(lengths: Tensor, *_: object) -> Indices:
    context = torch.library.get_ctx()
    rows, longest = context.new_dynamic_size(min=1), context.new_dynamic_size(min=1)
    return lengths.new_empty(rows), lengths.new_empty(rows), lengths.new_empty(longest)


order_rows = library.primitive(
    "order_rows(Tensor lengths, SymInt steps, SymInt batch, Tensor token) "
    "-> (Tensor, Tensor, Tensor)",
    _check_and_order,
    _allocate_order,
    reads_host_data=True,
)
"""The step and the sequence of each row to be packed, and `batch_sizes`.

`token` is a new empty tensor. It keeps AOTAutograd from merging two calls, or folding one with
constant lengths, either of which loses track of the results' sizes.
"""


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    step, sequence, batch_sizes = order_rows(lengths, *padded.shape[:2], torch.empty(0))
    return padded[step.to(input.device), sequence.to(input.device)], batch_sizes


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int, batch: int
) -> tuple[Tensor, Tensor]:
    step, sequence, lengths = locate_rows(batch_sizes, data.shape[0], steps, batch)
    padded = data.new_full((steps, batch, *data.shape[1:]), value)
    padded = padded.index_put((step.to(data.device), sequence.to(data.device)), data)
    return padded.transpose(0, 1) if batch_first else padded, lengths


pack = library.composite(
    "pack(Tensor input, Tensor lengths, bool batch_first) -> (Tensor, Tensor)", _pack
)
pad = library.composite(
    "pad(Tensor data, Tensor batch_sizes, bool batch_first, Scalar value, SymInt steps, "
    "SymInt batch) -> (Tensor, Tensor)",
    _pad,
)


def _stock_pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int, batch: int
) -> tuple[Tensor, Tensor]:
    return aten.pad_packed(data, batch_sizes, batch_first, value, steps)


STOCK: dict[library.Op, library.Op] = {
    pack: aten.pack_padded,
    pad: _stock_pad,
    locate_rows: _locate,
}
"""For each op that can be a node of a captured graph, the same in plain torch."""


def count_sequences(batch_sizes: Tensor) -> int:
    """The size of a packed batch. `capture` answers without reading the tensor where it can."""
    batch = int(batch_sizes[0])
    fakes.assume(batch >= 1)
    return batch


def batch_of(sequence: PackedSequence) -> int:
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    return count_sequences(sequence.batch_sizes)


def with_data(sequence: PackedSequence, data: Tensor) -> PackedSequence:
    return PackedSequence(data, sequence[1], sequence[2], sequence[3])


def spread(sequence: PackedSequence) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """The padded batch in the caller's order, its padding mask, and the index that packs it."""
    data, batch_sizes, sorted_indices, _ = sequence
    shape = batch_sizes.shape[0], batch_of(sequence)
    step, place, _ = locate_rows(batch_sizes, data.shape[0], *shape)
    place = place.to(data.device)
    index = step.to(data.device), place if sorted_indices is None else sorted_indices[place]
    padded = data.new_zeros((*shape, *data.shape[1:])).index_put(index, data)
    is_padding = data.new_ones(shape, dtype=torch.bool)
    return padded, is_padding.index_put(index, is_padding.new_zeros(())), index
