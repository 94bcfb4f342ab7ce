"""The reshaping in multi-head attention, for batched and unbatched inputs alike."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxcast.runtime.casts import traceable


@traceable
def sequence_first(input: Tensor) -> Tensor:
    return input.transpose(0, 1) if input.dim() == 3 else input


def has_fast_path(module: nn.MultiheadAttention | nn.TransformerEncoderLayer) -> bool:
    """For self-attention in inference. Only on that path is the result always contiguous."""
    if isinstance(module, nn.TransformerEncoderLayer):
        is_stock = bool(module.activation_relu_or_gelu) and module.norm1.eps == module.norm2.eps
        return is_stock and has_fast_path(module.self_attn)
    is_packed = module.in_proj_weight is not None and module.in_proj_bias is not None
    appends = module.bias_k is not None or module.add_zero_attn
    return module.batch_first and is_packed and not appends and module.num_heads % 2 == 0


@traceable
def takes_fast_path(query: Tensor, module: nn.Module, *masks: Tensor | None) -> bool:
    if module.training or query.dim() != 3 or not torch.backends.mha.get_fastpath_enabled():
        return False
    if any(mask is not None and mask.is_floating_point() for mask in masks):
        return False
    is_recorded = torch.is_grad_enabled() and any(
        x.requires_grad for x in (query, *module.parameters())
    )
    return not (is_recorded or torch.is_autocast_enabled("cuda"))


@traceable
def contiguous_if(input: Tensor, condition: bool) -> Tensor:
    return input.contiguous() if condition else input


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
