"""Open up multi-head attention, whose products and softmax need different precisions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from fxcast.analysis import consumers, effects, nodes
from fxcast.passes.builder import Splicer, splicing
from fxcast.passes.context import Context
from fxcast.runtime import attention


class Projections(NamedTuple):
    weight: Any
    """Query, key and value: packed in one matrix, or a list of three."""
    bias: Any
    out_weight: Any
    out_bias: Any


def _project(inputs: Sequence[Any], weight: Any, bias: Any) -> list[Any]:
    def thirds(packed: Any, dim: int = 0) -> list[Any]:
        parts = None if packed is None else packed.chunk(3, dim)
        return [None if parts is None else parts[index] for index in range(3)]

    if not isinstance(weight, list) and inputs[0] is inputs[1] is inputs[2]:
        return thirds(F.linear(inputs[0], weight, bias), -1)
    weights = weight if isinstance(weight, list) else thirds(weight)
    return [F.linear(*operands) for operands in zip(inputs, weights, thirds(bias), strict=True)]


def attend(splicer: Splicer, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    with splicer.part_of("multi_head_attention_forward"):
        return _attend(splicer, *args, **kwargs)


def _attend(
    splicer: Splicer,
    inputs: Sequence[Any],
    projections: Projections,
    heads: int,
    masks: tuple[Any, Any],
    need_weights: bool = False,
    average: bool = True,
    dropout: Any = 0.0,
    appended: Sequence[tuple[Any, Any]] = (),
    is_causal: bool = False,
) -> tuple[Any, Any]:
    """Attention over `[steps, (batch,) features]`. `masks` are the attention and padding ones."""
    query, key, value = _project(inputs, projections.weight, projections.bias)
    for key_step, value_step in appended:
        key, value = attention.append_step(key, key_step), attention.append_step(value, value_step)
    query, key, value = (attention.split_heads(x, heads) for x in (query, key, value))
    is_causal = is_causal and masks[1] is None and not need_weights
    mask = weights = None
    if not is_causal and any(given is not None for given in masks):
        mask = splicer.call(attention.merge_masks, *masks, heads, len(appended))
    dimensions = inputs[0].dim()
    if need_weights:
        scores = (query * query.size(-1) ** -0.5) @ key.transpose(-2, -1)
        weights = (scores if mask is None else attention.add_mask(scores, mask)).softmax(-1)
        if not isinstance(dropout, float | int) or dropout:
            weights = F.dropout(weights, dropout)
        mixed = weights @ value
        weights = attention.attention_weights(weights, dimensions, average)
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal)
    merged = attention.merge_heads(mixed, dimensions)
    return F.linear(merged, projections.out_weight, projections.out_bias), weights


def _functional(splicer: Splicer, given: dict[str, Any]) -> Any:
    weight = given["in_proj_weight"]
    if given["use_separate_proj_weight"]:
        weight = [given[f"{part}_proj_weight"] for part in "qkv"]
    return attend(
        splicer,
        [given["query"], given["key"], given["value"]],
        Projections(
            weight, *(given[k] for k in ("in_proj_bias", "out_proj_weight", "out_proj_bias"))
        ),
        given["num_heads"],
        masks=(given["attn_mask"], given["key_padding_mask"]),
        need_weights=given["need_weights"],
        average=given["average_attn_weights"],
        dropout=given["dropout_p"] if given["training"] else 0.0,
        appended=[(given["bias_k"], given["bias_v"])] * (given["bias_k"] is not None)
        + [(None, None)] * given["add_zero_attn"],
        is_causal=given["is_causal"],
    )


def _fast_attention(splicer: Splicer, given: dict[str, Any]) -> Any:
    """torch's inference fast path: batch first, self-attention, and any nonzero entry masks."""
    mask = None if given["mask"] is None else given["mask"] != 0
    is_padding = given["mask_type"] == 1
    output, weights = attend(
        splicer,
        [given["query"].transpose(0, 1)] * 3,
        Projections(*(given[k] for k in ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias"))),
        given.get("num_head") or given["num_heads"],
        masks=(None, mask) if is_padding else (mask, None),
        need_weights=given.get("need_weights", False),
        average=given.get("average_attn_weights", True),
    )
    return output.transpose(0, 1).contiguous(), weights


def _fast_encoder_layer(splicer: Splicer, given: dict[str, Any]) -> Any:
    def norm(x: Any, index: int) -> Any:
        weight, bias = given[f"norm_weight_{index}"], given[f"norm_bias_{index}"]
        return F.layer_norm(x, (given["embed_dim"],), weight, bias, given["eps"])

    def attend_to(x: Any) -> Any:
        # As on the slow path, so that a rule or a pin holds in training and in evaluation.
        with splicer.in_child("self_attn"):
            return _fast_attention(splicer, {**given, "query": x})[0]

    def feed_forward(x: Any) -> Any:
        x = F.linear(x, given["ffn_weight_1"], given["ffn_bias_1"])
        x = F.gelu(x) if given["use_gelu"] else F.relu(x)
        return F.linear(x, given["ffn_weight_2"], given["ffn_bias_2"])

    x = given["src"]
    for index, block in enumerate((attend_to, feed_forward), 1):
        x = x + block(norm(x, index)) if given["norm_first"] else norm(x + block(x), index)
    return x.contiguous()


_OPENERS: dict[str, Callable[[Splicer, dict[str, Any]], Any]] = {
    "multi_head_attention_forward": _functional,
    "_native_multi_head_attention": _fast_attention,
    "_transformer_encoder_layer_fwd": _fast_encoder_layer,
}


def _can_open(node: Node, given: dict[str, Any]) -> bool:
    options = ("training", "need_weights", "average_attn_weights", "is_causal", "add_zero_attn")
    return (
        all(
            x.dtype == torch.float32 and not x.is_nested
            for x in nodes.tensors_in(nodes.value(node))
        )
        and not any(isinstance(given.get(option), Node) for option in options)
        and given.get("static_k") is None
        and given.get("static_v") is None
    )


def _adds_mask_to_scores(node: Node) -> bool:
    if nodes.op_name(node) != "baddbmm" or effects.is_in_place(node):
        return False
    return len(node.args) == 3 and not node.kwargs and consumers.gives_scores(node)


def open_attention(graph: Graph, context: Context) -> None:
    for node in context.walk(graph.nodes):
        if _adds_mask_to_scores(node) and _can_open(node, {}):
            with splicing(node) as splicer:
                mask, query, key = splicer.proxies(node.args)
                splicer.finish(torch.bmm(query, key) + mask)
            continue
        opener = _OPENERS.get(nodes.op_name(node))
        if opener and _can_open(node, given := nodes.named_arguments(node)):
            with splicing(node) as splicer:
                splicer.finish(opener(splicer, splicer.proxies(given)))
