"""How DTensor may split the products of `linear` between ranks."""

import functools
from typing import Any

import torch


@functools.cache
def register() -> None:
    """Call it once a DTensor has been seen: importing that takes a second."""
    from torch.distributed.tensor import Partial, Replicate, Shard
    from torch.distributed.tensor.experimental import register_sharding

    def splits(left: Any, bias: Any, outputs: int) -> list[tuple[Any, ...]]:
        """Of the result, input, matrix and bias. `outputs` is a dimension of the matrix."""
        last, whole = left.ndim - 1, Replicate()
        found = [
            (whole, whole, whole, whole),
            (Shard(last), whole, Shard(outputs), Shard(0)),
            (Partial(), Shard(last), Shard(1 - outputs), Partial()),
            *((Shard(dim), Shard(dim), whole, whole) for dim in range(last)),
        ]
        return [(*others, None if bias is None else added) for *others, added in found]

    @register_sharding(torch.ops.fxcast.linear.default)
    def _(input: Any, weight: Any, bias: Any, rounded: Any) -> list[Any]:
        return [([out], [x, w, b, w]) for out, x, w, b in splits(input, bias, outputs=0)]

    @register_sharding(torch.ops.fxcast.matmul.default)
    def _(left: Any, right: Any, bias: Any, dtype: Any) -> list[Any]:
        return [([out], [x, w, b, None]) for out, x, w, b in splits(left, bias, outputs=1)]
