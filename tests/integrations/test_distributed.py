"""DDP, FSDP2 and tensor parallelism on two gloo ranks on loopback, against one float32 process."""

import copy
import multiprocessing
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fxcast
from tests.marks import slow
from tests.programs import compiled, error

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
LOSS_WEIGHT = 1e-9
"""Too small for float16 without a scale."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.up = nn.LSTM(512, 128), nn.Linear(128, 512)
        self.recur = nn.Linear(128, 128)

    def forward(self, x):
        rows = self.rnn(x)[0]
        hidden, outputs = torch.zeros_like(rows[0]), []
        for row in rows:
            hidden = row + self.recur(hidden).tanh()
            outputs.append(hidden)
        return self.up(torch.stack(outputs)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        # Each fills one of DDP's buckets, where Dynamo splits the graph.
        self.shared, self.block = nn.Linear(512, 512), Block()

    def forward(self, x):
        return self.shared(self.block(self.shared(x)))


def with_ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.block, model):
        fully_shard(part, mesh=mesh)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train_beside_one_process(rank, parallelize, enables=False, **options):
    torch._dynamo.reset()
    torch.manual_seed(0)
    single = Model()
    initial, model = copy.deepcopy(single), copy.deepcopy(single)
    if not enables:
        parallel = compiled(parallelize(model), **options)
    elif parallelize is with_ddp:
        parallel = with_ddp(fxcast.enable(model, **options))
    else:
        parallel = fxcast.enable(parallelize(model), **options)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5 / LOSS_WEIGHT) for m in (single, model)]
    for _ in range(4):
        x = torch.randn(5, 2, 3, 512)
        (single(x.flatten(1, 2)) - 1).square().mean().mul(LOSS_WEIGHT).backward()
        (parallel(x[:, rank]) - 1).square().mean().mul(LOSS_WEIGHT).backward()
        for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
            assert error(whole(ours.grad), theirs.grad) < 1e-2
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs, first in zip(
        *(m.parameters() for m in (model, single, initial)), strict=True
    ):
        assert error(whole(ours) - first, theirs - first) < 1e-2
    report = fxcast.report()
    assert report.graphs > 1, report
    assert report.half_flops_share == 1 and report.lowered_ops.keys() >= {"lstm", "loop"}, report


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.gate(x)) + self.up(x))


def split_tensors_beside_one_process(shape, keeps_dtensors, enables=False, **options):
    """`shape` is that of the mesh: the ranks of FSDP2, and those that share each product."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    single, x = nn.Sequential(Gated(), Gated()), torch.randn(2, 4, 32)
    model, mesh = copy.deepcopy(single), init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    columns = ColwiseParallel(use_local_output=not keeps_dtensors)
    for block in model:
        parallelize_module(
            block, mesh["tp"], {"gate": columns, "up": columns, "down": RowwiseParallel()}
        )
    if not keeps_dtensors:
        fully_shard(model, mesh=mesh["dp"])
    parallel = fxcast.enable(model, **options) if enables else compiled(model, **options)
    expected, actual = single(x), parallel(x) + 0
    assert 1e-5 < error(actual, expected) < 2e-3
    for output in (expected, actual):
        output.square().mean().mul(LOSS_WEIGHT).backward()
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        assert error(whole(ours.grad), theirs.grad) < 1e-2
    if options.get("kernels") is False:
        assert 1e-5 < fxcast.compare(parallel, x).error < 2e-3
    assert {row.dtype for row in fxcast.report().rows if row.op == "linear"} == {"float16"}


def one_of_each_kind(rank):
    train_beside_one_process(rank, with_ddp, compiler="aot_eager")
    train_beside_one_process(rank, with_fsdp, enables=True, compiler="aot_eager")
    # These are the products and the scales that a GPU gets.
    split_tensors_beside_one_process((1, 2), True, compiler="aot_eager", kernels=False)


def all_under_inductor(rank):
    train_beside_one_process(rank, with_ddp, compiler="inductor")
    for weight_cache in ("auto", "frozen"):
        train_beside_one_process(rank, with_fsdp, compiler="inductor", weight_cache=weight_cache)
    for parallelize in (with_ddp, with_fsdp):
        train_beside_one_process(rank, parallelize, enables=True, compiler="inductor")
    split_tensors_beside_one_process((1, 2), True, compiler="inductor")
    split_tensors_beside_one_process((1, 2), False, enables=True, compiler="inductor")
    split_tensors_beside_one_process((2, 1), False, compiler="inductor")


def run_rank(rank, store, checks):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    checks(rank)
    dist.destroy_process_group()


@pytest.mark.parametrize("checks", [one_of_each_kind, slow(all_under_inductor)])
def test_two_ranks_train_as_one_process(tmp_path, checks):
    multiprocessing.set_forkserver_preload([__name__, "fxcast.backend"])  # Once for both ranks.
    torch.multiprocessing.start_processes(
        run_rank, (tmp_path / "store", checks), nprocs=2, start_method="forkserver"
    )


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--fsdp"]])
def test_example_learns_under_torchrun(flags):
    example = Path(__file__).parents[2] / "examples" / "distributed.py"
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", example, "--steps=40", "--compiler=aot_eager", *flags]
    output = subprocess.check_output(
        [sys.executable, *launch, *options], text=True, env=os.environ | LOOPBACK, timeout=300
    )
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 3
