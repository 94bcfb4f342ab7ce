"""A scan as one launch of a generated kernel, or with products as a launch between each two.

Nothing waits for the device, and every buffer comes from torch, so a CUDA graph can capture it.
"""

import functools
import importlib.util
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxcast import formats
from fxcast.kernels.cuda import layer
from fxcast.kernels.cuda.scan_source import Source, strides_of
from fxcast.kernels.scan.cuts import Grain
from fxcast.kernels.scan.program import Buffer, Kernel, Product, Program, Unsupported
from fxcast.torch_internals import inductor

_log = logging.getLogger(__name__)

GRAIN = Grain(part_size=256, alignment=1, least_part_size=32, takes_large_pieces=False)
"""One element for each thread of eight warps, and at least for each of one warp."""

# Backward computes values again and compares them with forward's, so both must round alike.
_OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}
if not torch.version.hip:
    _OPTIONS["enable_reflect_ftz"] = False  # Or libdevice takes a subnormal number for zero.


def describe() -> str:
    return "Triton"


def check() -> None:
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("Triton is not installed")


def _on(device: torch.device, operand: Tensor) -> Tensor:
    """torch lets a CPU tensor with no dimensions meet those of any device."""
    if operand.device == device:
        return operand
    distinct = operand[tuple(slice(None if stride else 1) for stride in operand.stride())]
    if distinct.numel() == 1:  # As an argument of a launch, which waits for no copy.
        moved = operand.new_empty((), device=device).fill_(distinct.reshape(()))
    else:
        moved = distinct.contiguous().to(device, non_blocking=True)
    return moved.expand(operand.shape)


def _multiplication(
    product: Product, weights: Sequence[Tensor], buffers: dict[Buffer, Tensor]
) -> Callable[[], object]:
    weight = formats.unpack(weights[product.weight], (product.depth, product.columns))
    sums = buffers[product.sums].view(-1, product.pitch)[:, : product.columns]
    return layer.bind_product(buffers[product.left].view(-1, product.depth), weight, sums)


class _Kernel:
    def __init__(self, program: Program) -> None:
        self._program, self._source = program, Source(program)
        module, path = inductor.load_python(str(self._source))
        _log.info("The source of a scan's kernel is in %s", path)
        self._function, self._binaries = module.scan, dict[torch.device, Any]()
        self._compile()  # A failure is in time here for the compiled step to take over.

    def _compile(self) -> Any:
        """For the current device. Triton's interpreter gives None."""
        program, arguments = self._program, list[Any]()
        for buffer in program.operands:
            arguments += [buffer.dtype, *strides_of(buffer, program)]
        arguments += [*(buffer.dtype for buffer in self._source.handed_on), torch.float32]
        arguments += [0] * (len(self._function.arg_names) - len(arguments))
        return self._function.warmup(
            *arguments, grid=(1,), num_warps=self._source.warps, **_OPTIONS
        )

    def _launcher(
        self, device: torch.device, instances: int, arguments: Sequence[Any]
    ) -> Callable[..., None]:
        """It passes addresses straight to the binary, which spares Triton's look at each."""
        if device not in self._binaries:
            self._binaries[device] = self._compile()
        if (binary := self._binaries[device]) is None:
            return functools.partial(self._function[instances,], *arguments)
        addresses = (x.data_ptr() if isinstance(x, Tensor) else x for x in arguments)
        return functools.partial(binary[instances, 1, 1], *addresses)

    def __call__(
        self, operands: Sequence[Tensor], weights: Sequence[Tensor], length: int, is_reversed: bool
    ) -> None:
        program, like = self._program, operands[0]
        _, rows, parts, _ = like.shape
        arguments = list[Any]()
        for buffer, given in zip(program.operands, operands, strict=True):
            operand = _on(like.device, given)
            arguments += [operand, *map(operand.stride, strides_of(buffer, program))]
        buffers = {x: like.new_empty(rows * x.size, dtype=x.dtype) for x in self._source.handed_on}
        scratch = like.new_empty(rows * parts * self._source.scratch_size, dtype=torch.float32)
        arguments += [*buffers.values(), scratch, parts, length]
        arguments += (length - 1, -1) if is_reversed else (0, 1)
        stages = [
            [_multiplication(product, weights, buffers) for product in stage.products]
            for stage in program.stages[:-1]
        ]
        with torch.cuda.device_of(like):
            launch = self._launcher(like.device, rows * parts, arguments)
            if not stages:
                return launch()
            for done in range(length):
                for stage, multiplications in enumerate(stages):
                    launch(done, stage)
                    for multiply in multiplications:
                        multiply()
            launch(length, 0)


def build(program: Program) -> Kernel:
    return _Kernel(program)
