"""The weight cache under DDP and FSDP2, on one rank."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from fxcast.runtime import cache
from tests.runtime.test_cache_models import (
    compiled,
    empty_cache,  # noqa: F401
    mlp,
)


def shard(model, **fields):
    for layer in (model[0], model[2]):
        layer.forward = compiled(layer.forward, **fields)
        fully_shard(layer)
    return fully_shard(model)


def replicate(model, **fields):
    return compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), **fields)


@pytest.mark.parametrize("distribute", [shard, replicate])
def test_a_distributed_model_really_trains(distribute, process_group):
    def losses(**fields):
        torch.manual_seed(0)
        # Each weight fills a bucket, so DDP splits the graph.
        model, x, seen = distribute(mlp(20_000), **fields), torch.randn(4, 16), []
        optimizer = torch.optim.SGD(model.parameters(), 2e-3)
        for _ in range(4):
            with torch.no_grad():
                seen.append(model(x).square().mean().item())
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen

    seen = losses(weight_cache="frozen")
    assert (cache.statistics().hits > 0) == (distribute is replicate)
    assert seen == losses(weight_cache="off") and seen[-1] < 0.9 * seen[0]
