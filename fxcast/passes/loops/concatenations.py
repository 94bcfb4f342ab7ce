"""A product over `cat([x, h])` becomes a sum of two, so that the part of `x` can leave the step."""

import functools
import itertools
import operator
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.passes import builder
from fxcast.passes.loops import purity


def _columns(node: Node, input: Node) -> list[Node]:
    """What `input` joins along its last dimension, if each has a fixed width and the same dtype."""
    if op_name(input) != "cat" or not isinstance(nodes.argument(input, 0, "tensors"), tuple | list):
        return []
    parts, joined = nodes.nodes_in(nodes.argument(input, 0, "tensors")), value(input)
    fits = nodes.argument(input, 1, "dim", 0) in (-1, joined.dim() - 1) and all(
        (x.dim(), x.dtype) == (joined.dim(), value(node).dtype) and isinstance(x.shape[-1], int)
        for x in map(value, parts)
    )
    return parts if fits else []


def _split(node: Node, runs: list[list[Node]]) -> None:
    with builder.splicing(node) as splicer:
        _, weight, bias = splicer.proxies(matrix_product(node))
        terms, start = list[torch.Tensor](), 0
        for run in runs:
            parts = splicer.proxies(run)
            input = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
            end = start + sum(value(part).shape[-1] for part in run)
            if op_name(node) == "linear":
                terms.append(F.linear(input, weight[:, start:end], None if terms else bias))
            elif terms or bias is None:
                terms.append(input @ weight[start:end])
            else:
                terms.append(torch.addmm(bias, input, weight[start:end]))
            start = end
        splicer.finish(functools.reduce(operator.add, terms))


def open_sums(loop: Loop) -> None:
    """`addmm(x, h, weight)` becomes `x + h @ weight`, a product whose gradient can be deferred."""
    for node in purity.pure_nodes(loop):
        if op_name(node) == "addmm" and len(node.args) == 3 and not node.kwargs:
            dtypes = {value(x).dtype for x in (node, *node.all_input_nodes)}
            if matrix_product(node) is None and dtypes in ({torch.float32}, {torch.float64}):
                with builder.splicing(node) as splicer:
                    addend, input, weight = splicer.proxies(node.args)
                    splicer.finish(addend + input @ weight)


def split_products(loop: Loop, without_state: Collection[Node]) -> None:
    steady, pure = purity.steady_nodes(loop), purity.pure_nodes(loop)
    for node in pure:
        product = matrix_product(node)
        if product and product[0] in pure and product[1] in steady:
            if product[2] is None or product[2] in steady:
                by_kind = itertools.groupby(
                    _columns(node, product[0]), lambda x: (x in steady, x in without_state)
                )
                if len(runs := [list(run) for _, run in by_kind]) > 1:
                    _split(node, runs)
