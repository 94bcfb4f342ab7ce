"""Lay a call's tensors out as a kernel takes them, and its results as the caller does."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast.kernels.scan.axes import Axis, row_shape
from fxcast.kernels.scan.lowering import dense_strides
from fxcast.kernels.scan.program import Access, Buffer, Role
from fxcast.kernels.scan.values import Value

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Operand:
    """A tensor that is dense in `order`, with a leading dimension for the steps if it has one.

    A kernel uses it where it lies if it can, and otherwise a copy with one row after another.
    """

    def __init__(
        self, number: int, role: Role, value: Value, order: Sequence[int], axes: Sequence[Axis]
    ) -> None:
        shape, strides = row_shape(value, axes), dense_strides(value.shape, order)
        strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True))
        dims, whole = [axis.dims.get(value) for axis in axes], dense_strides(value.shape, order)
        self._grid = [axis.count for axis in axes]
        self._counts = [1 if dim is None else n for dim, n in zip(dims, self._grid, strict=True)]
        self._jumps = [0 if dim is None else shape[dim] * whole[dim] for dim in dims]
        self._shape, self._strides, self._whole_shape = shape, strides, value.shape
        self._lacking = [
            (1 + place, value in axis.shares)
            for place, axis in enumerate(axes)
            if dims[place] is None and axis.count > 1
        ]
        is_state = role in (Role.STATE, Role.TOTAL)
        is_native = value.dtype == torch.float32 or (not is_state and value.dtype in _KERNEL_DTYPES)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._is_direct = (
            is_native
            # Or the program would have the size of the batch in its strides.
            and (self._counts[0] == 1 or span <= self._jumps[0])
            and (role is Role.INPUT or not self._lacking)
            and (not is_state or span == math.prod(shape))
        )
        size = span if self._is_direct else math.prod(shape)
        self.buffer = Buffer(number, role, size, value.dtype if self._is_direct else torch.float32)
        self.access = Access(self.buffer, 0, strides if self._is_direct else dense_strides(shape))

    def _by_row(self, tensor: Tensor, steps: int, stride: int) -> Tensor:
        sizes, strides = (*self._counts, *self._shape), (*self._jumps, *self._strides)
        return tensor.as_strided((steps, *sizes), (stride, *strides))

    def _in_place(self, tensor: Tensor, steps: int, stride: int) -> Tensor:
        return tensor.as_strided((steps, *self._grid, self.buffer.size), (stride, *self._jumps, 1))

    def read(self, tensor: Tensor, length: int) -> Tensor:
        stride = tensor.stride(0) if tensor.dim() > len(self._shape) else 0
        if self._is_direct:
            return self._in_place(tensor, length, stride)
        rows = self._by_row(tensor, length if stride else 1, stride).to(self.buffer.dtype)
        return rows.contiguous().view(*rows.shape[:3], -1).expand(length, *self._grid, -1)

    def room_for(self, result: Tensor, steps: int) -> Tensor:
        """What the kernel writes, for `finish` to make `result` of."""
        if self._is_direct:
            return self._in_place(result, steps, math.prod(self._whole_shape))
        return result.new_empty((steps, *self._grid, self.buffer.size), dtype=self.buffer.dtype)

    def start(self, state: Tensor) -> Tensor:
        """As `room_for`, with the values of `state` in it."""
        room = self.room_for(state, 1)
        if not self._is_direct:
            room.view(*room.shape[:3], *self._shape).copy_(self._by_row(state, 1, 0))
            for dim, is_share in self._lacking:
                if is_share:
                    room.narrow(dim, 1, room.shape[dim] - 1).zero_()
        return room

    def finish(self, room: Tensor, result: Tensor) -> None:
        if self._is_direct:
            return
        for dim, is_share in self._lacking:
            # Without shares the rows agree, except on a bound that each took from its own values.
            room = room.sum(dim, keepdim=True) if is_share else room.amax(dim, keepdim=True)
        rows = self._by_row(result, len(room), math.prod(self._whole_shape))
        rows.copy_(room.view(rows.shape))
