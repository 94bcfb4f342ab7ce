"""Lay out a layer's input on a GPU so that it takes one product.

torch copies a transposed input into rows only if the weight requires a gradient, which a half copy
in inference does not. `[512, 2, 768]` would then take 512 products of two rows.
"""

import itertools

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.passes import builder
from fxcast.passes.context import Context
from fxcast.torch_internals import fakes


def _has_even_rows(tensor: Tensor) -> bool:
    sizes, strides = (map(fakes.size_hint, x[:-1]) for x in (tensor.shape, tensor.stride()))
    dims = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(dims))


def _needs_copy(input: Node) -> bool:
    traced = nodes.value(input)
    if not isinstance(traced, Tensor) or not traced.is_cuda or traced.dtype != torch.float32:
        return False
    return traced.layout == torch.strided and not traced.is_nested and not _has_even_rows(traced)


def fold_rows(graph: Graph, context: Context) -> None:
    wrapped = context.inside_function_transforms()
    for node in context.walk(x for x in graph.nodes if x not in wrapped):
        if (product := matrix_product(node)) is None or not _needs_copy(input := product[0]):
            continue
        if not context.has_subclass(node):
            with graph.inserting_before(node):
                traced = nodes.value(input).clone(memory_format=torch.contiguous_format)
                rows = builder.call(node, torch.ops.aten.contiguous.default, input, traced=traced)
            node.replace_input_with(input, rows)
