"""A program in plain torch: what it means, for the tests of the generators."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast import formats
from fxcast.kernels.scan import pointwise
from fxcast.kernels.scan.cuts import Grain
from fxcast.kernels.scan.program import Access, Apply, Buffer, Expression, Kernel, Nest, Program

GRAIN = Grain(part_size=64)

Memory = dict[Buffer, Tensor]
"""Each is `[rows, parts, size]`."""


def describe() -> str:
    return "interpreted"


def _places(access: Access, shape: Sequence[int]) -> Tensor:
    places = torch.tensor(access.offset)
    for size, stride in zip(shape, access.strides, strict=True):
        places = places[..., None] + stride * torch.arange(size)
    return places


def _evaluate(expression: Expression, shape: Sequence[int], memory: Memory) -> Tensor:
    if isinstance(expression, Access):
        return memory[expression.buffer][:, :, _places(expression, shape)].float()
    if isinstance(expression, Apply):
        operands = (_evaluate(operand, shape, memory) for operand in expression.operands)
        return pointwise.OPS[expression.op].torch(*operands).float()
    return torch.tensor(expression)


def _run_nest(nest: Nest, memory: Memory) -> None:
    for target, expression, reduction in nest.stores:
        tensor, shape = memory[target.buffer], nest.shape
        value = _evaluate(expression, shape, memory).expand(*tensor.shape[:2], *shape)
        if reduction:
            dims = [2 + axis for axis, stride in enumerate(target.strides) if not stride]
            value = pointwise.REDUCTIONS[reduction].torch(value, dims, keepdim=True)
        tensor[:, :, _places(target, value.shape[2:])] = value.to(tensor.dtype)


def _run(
    program: Program,
    operands: Sequence[Tensor],
    weights: Sequence[Tensor],
    length: int,
    is_reversed: bool,
) -> None:
    grid = operands[0].shape[1:3]
    for step in range(length)[:: -1 if is_reversed else 1]:
        # Whatever is read before it is written shows up as NaN.
        memory = {x: torch.full((*grid, x.size), torch.nan) for x in program.buffers}
        for buffer, tensor in zip(program.operands, operands, strict=True):
            memory[buffer] = tensor[step % len(tensor)]
        for stage in program.stages:
            for nest in stage.nests:
                _run_nest(nest, memory)
            for product in stage.products:
                weight = formats.unpack(weights[product.weight], (product.depth, product.columns))
                sums = memory[product.sums].view(-1, product.pitch)[:, : product.columns]
                sums.copy_(memory[product.left].view(-1, product.depth) @ weight.float())


def build(program: Program) -> Kernel:
    return functools.partial(_run, program)
