"""Under any function mode, torch's attention layers leave their fast path. Keep its strides."""

import inspect
from typing import Any

from torch import nn

from fxcast.runtime import attention
from fxcast.torch_internals import fx_graphs, regions

LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_SIGNATURE = inspect.signature(nn.MultiheadAttention.forward)


@regions.untraced
def with_their_strides(layer: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """The result of a layer's `forward`."""
    if fx_graphs.is_tracing_without_dynamo():
        return result
    if type(layer).forward is nn.TransformerEncoderLayer.forward and attention.has_fast_path(layer):
        is_fast = attention.takes_fast_path(args[0] if args else kwargs["src"], layer)
        return attention.contiguous_if(result, is_fast and not result.is_nested)
    if type(layer).forward is not nn.MultiheadAttention.forward or not attention.has_fast_path(
        layer
    ):
        return result
    given = _SIGNATURE.bind(layer, *args, **kwargs).arguments
    query, masks = given["query"], map(given.get, ("attn_mask", "key_padding_mask"))
    is_fast = query is given["key"] is given["value"] and attention.takes_fast_path(
        query, layer, *masks
    )
    return attention.contiguous_if(result[0], is_fast and not query.is_nested), result[1]
