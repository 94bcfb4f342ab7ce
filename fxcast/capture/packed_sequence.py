"""What Dynamo traces in place of the functions of `torch.nn.utils.rnn`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.rnn import PackedSequence

from fxcast.ops import packed_sequence


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    if isinstance(lengths, Tensor):
        lengths = lengths.to(torch.int64)
    else:
        lengths = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    sorted_indices = unsorted_indices = None
    if not enforce_sorted:
        lengths, order = torch.sort(lengths, descending=True)
        sorted_indices, unsorted_indices = order.to(input.device), order.argsort().to(input.device)
        input = input.index_select(0 if batch_first else 1, sorted_indices)
    data, batch_sizes = packed_sequence.pack(input, lengths, bool(batch_first))
    return PackedSequence(data, batch_sizes, sorted_indices, unsorted_indices)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    # `pad_sequence` compares the lengths, and so would be compiled again for each order of them.
    rows, steps = torch.cat(list(sequences)), 0
    for sequence in sequences:
        steps = max(steps, sequence.shape[0])
    lengths = torch.tensor([sequence.shape[0] for sequence in sequences], device="cpu")
    index = lengths.cumsum(0) - lengths + torch.arange(steps, device="cpu")[:, None]
    padded = rows[index.clamp(max=rows.shape[0] - 1).to(rows.device)]
    return pack_padded_sequence(padded, lengths, False, enforce_sorted)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, order = sequence
    steps = batch_sizes.shape[0] if total_length is None else total_length
    value, batch = guard_scalar(padding_value), packed_sequence.batch_of(sequence)
    padded, lengths = packed_sequence.pad(data, batch_sizes, bool(batch_first), value, steps, batch)
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]
