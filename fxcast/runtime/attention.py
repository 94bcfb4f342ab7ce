"""The reshaping in multi-head attention, for batched and unbatched inputs alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.runtime.casts import traceable


@traceable
def sequence_first(input: Tensor) -> Tensor:
    return input.transpose(0, 1) if input.dim() == 3 else input


@traceable
def split_heads(input: Tensor, heads: int) -> Tensor:
    """`[steps, (batch,) features]` to `[batch, heads, steps, features / heads]`."""
    batched = input if input.dim() == 3 else input.unsqueeze(1)
    return batched.unflatten(2, (heads, -1)).permute(1, 2, 0, 3)


@traceable
def merge_heads(input: Tensor, dimensions: int) -> Tensor:
    merged = input.permute(2, 0, 1, 3).flatten(2)
    return merged if dimensions == 3 else merged.squeeze(1)


@traceable
def append_step(input: Tensor, step: Tensor | None) -> Tensor:
    """`input` with one more key or value at its end: `step`, or zeros."""
    last = input.new_zeros(()) if step is None else step.flatten()
    return torch.cat([input, last.expand(1, *input.shape[1:])])


@traceable
def attention_weights(weights: Tensor, dimensions: int, average: bool) -> Tensor:
    weights = weights.mean(1) if average else weights
    return weights if dimensions == 3 else weights.squeeze(0)


@traceable
def merge_masks(
    attention: Tensor | None, padding: Tensor | None, heads: int, appended: int
) -> Tensor | None:
    """One mask for `[batch, heads, steps, keys]`: additive, or bool where True may attend."""
    if attention is not None and attention.dim() == 3:
        attention = attention.unflatten(0, (-1, heads))
    if padding is not None:
        padding = padding.reshape(-1, 1, 1, padding.shape[-1])
    masks = [
        F.pad(m, (0, appended)) if appended else m for m in (attention, padding) if m is not None
    ]
    if len(masks) == 2:
        first, second = masks
        if first.dtype == torch.bool:
            masks = [first | second if second.dtype == torch.bool else add_mask(second, ~first)]
        else:
            masks = [add_mask(first, ~second if second.dtype == torch.bool else second)]
    if not masks:
        return None
    return ~masks[0] if masks[0].dtype == torch.bool else masks[0]


@traceable
def add_mask(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return torch.where(mask, scores, -torch.inf) if mask.dtype == torch.bool else scores + mask
