"""Packing and padding by arithmetic on indices, which ONNX can express."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.torch_internals import exporting


def _starts(batch_sizes: Tensor) -> Tensor:
    return batch_sizes.cumsum(0) - batch_sizes


def _counts_above(counts: Tensor, size: int) -> Tensor:
    """Turns lengths into batch sizes, and back."""
    return (torch.arange(size, device="cpu")[:, None] < counts).long().sum(1)


def locate_rows(batch_sizes: Tensor, rows: int, steps: int, batch: int) -> tuple[Tensor, ...]:
    starts = _starts(batch_sizes)
    step = batch_sizes.new_zeros(rows).scatter(0, starts, torch.ones_like(starts)).cumsum(0) - 1
    sequence = torch.arange(rows, device="cpu") - starts.index_select(0, step)
    return step, sequence, _counts_above(batch_sizes, batch)


def packed_rows(padded: Tensor, batch_sizes: Tensor, rows: int) -> Tensor:
    step, sequence, _ = locate_rows(batch_sizes, rows, *padded.shape[:2])
    return padded[step.to(padded.device), sequence.to(padded.device)]


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    is_sorted = lengths == lengths.sort(descending=True).values
    exporting.check(lengths.shape[0] == padded.shape[1])
    exporting.check_values(
        (is_sorted & (lengths > 0) & (lengths <= padded.shape[0])).all(),
        "pack_padded_sequence: each length must be from 1 to the steps of the input, and they "
        "must be sorted in decreasing order unless enforce_sorted is False",
    )
    rows, longest = lengths.sum().item(), lengths.max().item()
    exporting.check(rows >= 1)
    exporting.check(longest >= 1)
    batch_sizes = _counts_above(lengths, longest)  # type: ignore[arg-type]
    return packed_rows(padded, batch_sizes, rows), batch_sizes  # type: ignore[arg-type]


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, steps: int, batch: int
) -> tuple[Tensor, Tensor]:
    lengths = _counts_above(batch_sizes, batch)
    exporting.check_values(
        (lengths <= steps).all(),
        "pad_packed_sequence: total_length must be at least the length of the longest sequence",
    )
    step, sequence = torch.arange(steps, device="cpu"), torch.arange(batch, device="cpu")
    starts = _starts(batch_sizes).index_select(0, step.minimum(lengths.max() - 1))
    # Row 0 is the padding.
    rows = torch.where(step[:, None] < lengths, starts[:, None] + sequence + 1, 0)
    padded = F.pad(data, (0, 0) * (data.dim() - 1) + (1, 0), value=value)[rows.to(data.device)]
    return padded.transpose(0, 1) if batch_first else padded, lengths
