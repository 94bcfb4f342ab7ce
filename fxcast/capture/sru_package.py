"""What Dynamo traces in place of the `sru` package's recurrence."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.utils.rnn import PackedSequence

from fxcast.ops import packed_sequence
from fxcast.ops.sru_scan import sru


def recurrence(
    U: Tensor,
    x: Tensor,
    weight_c: Tensor,
    bias: Tensor,
    c_init: Tensor,
    activation_type: int,
    hidden_size: int,
    bidirectional: bool,
    has_skip_term: bool,
    scale_x: Tensor | None = None,
    dropout_mask_c: Tensor | None = None,
    mask_pad: Tensor | None = None,
    amp_recurrence_fp16: bool = False,
) -> tuple[Tensor, Tensor]:
    if activation_type not in (0, 1):
        raise ValueError(f"Activation type must be 0 or 1, not {activation_type}")
    return sru(
        U,
        x,
        weight_c,
        bias,
        c_init,
        scale_x,
        dropout_mask_c,
        mask_pad,
        guard_scalar(hidden_size),
        bool(bidirectional),
        bool(has_skip_term),
        activation_type == 1,
        bool(amp_recurrence_fp16) and U.dtype != torch.bfloat16,
    )


def cuda_recurrence(U: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """On CUDA the package returns float32 unless asked for float16, and one step in 2-D."""
    weight_c, bias, c_init, *rest = args
    wants_half = rest[7] if len(rest) > 7 else kwargs.get("amp_recurrence_fp16", False)
    if U.dtype != torch.float64:
        c_init = c_init.half() if wants_half and U.dtype == torch.float16 else c_init.float()
    hidden, cell = recurrence(U, x, weight_c, bias, c_init, *rest, **kwargs)
    return hidden if x.dim() == 3 else hidden[0], cell


def packed_forward(
    forward: Any, self: nn.Module, input: PackedSequence, c0: Any = None, mask_pad: Any = None
) -> tuple[PackedSequence, Tensor]:
    """`SRU.forward` builds the mask of a PackedSequence in Python, from each length's value."""
    # With a symbolic width, torch cannot tell the sizes of the package's views.
    torch._check(input.data.shape[-1] == self.input_size)
    padded, mask_pad, index = packed_sequence.spread(input)
    hidden, cells = forward(self, padded, c0, mask_pad)
    return packed_sequence.with_data(input, hidden[index]), cells
