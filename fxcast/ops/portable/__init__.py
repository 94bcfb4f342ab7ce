"""fxcast's ops in torch's own, for any length: what an exported program holds in their place.

The reference kernels loop in Python, so a trace of them has one length. These use torch's `scan`.
"""

import functools

import torch

from fxcast.cells.call import CELL_OF
from fxcast.ops import linear, packed_sequence, sru_scan
from fxcast.ops.library import Op
from fxcast.ops.portable import layers, packing, sru


def _linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, rounded: torch.Tensor
) -> torch.Tensor:
    bias = None if bias is None else bias.to(input.dtype)
    return torch.nn.functional.linear(input, rounded.to(input.dtype), bias)


def replacements(run_layer: layers.Run = layers.by_scan) -> dict[Op, Op]:
    """For each op that can be a node of an exported graph."""
    recurrent = {
        getattr(torch.ops.fxcast, op).default: functools.partial(layers.run, run_layer, op)
        for op in CELL_OF
    }
    return recurrent | {
        linear.linear: _linear,
        packed_sequence.locate_rows: packing.locate_rows,
        packed_sequence.pack: packing.pack,
        packed_sequence.pad: packing.pad,
        sru_scan.sru: sru.run,
    }
