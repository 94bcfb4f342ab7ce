"""What Inductor would put in a CUDA graph, from the code that it writes for fake CUDA tensors."""

import contextlib
import re

import pytest
import torch
from torch import nn
from torch._inductor import compile_fx
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from fxcast.formats import PLAIN
from fxcast.runtime import frozen
from tests.kernels.cuda.check_launches import random
from tests.kernels.cuda.check_loops import decaying
from tests.kernels.cuda.test_models import packing
from tests.programs import net

pytestmark = [
    pytest.mark.usefixtures("fake_cuda"),
    pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled"),
]


def replayed(model):
    return torch.compile(model, backend="fxcast", mode="reduce-overhead", fullgraph=True)


def captured(graph):
    return "".join(re.findall(r"(?ms)^def partition_\d+\(.*?^    return", graph.source))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_scan_is_captured_unless_it_reads_the_host(graphs, device):
    with torch.device("cuda"):
        model = net(decaying)
    input = random(20, 3, 16).requires_grad_()
    replayed(model)(input, torch.empty((), device=device)).sum().backward()
    assert ["prechecked.scan" in x.source for x in graphs] == [True] * 2
    assert ["prechecked.scan" in captured(x) for x in graphs] == [device == "cuda"] * 2


def test_packing_gives_a_cuda_graph_no_tuple(graphs):
    with torch.device("cuda"):
        model = net(packing, rnn=nn.GRU(16, 16, 2))
    # The code is written by then, and fake lengths cannot run it.
    with contextlib.suppress(DynamicOutputShapeException):
        replayed(model)(random(5, 3, 16).requires_grad_(), torch.empty(3, dtype=torch.int64))
    (order,) = re.findall(r"(buf\d+) = \S*order_rows", graphs[0].source)
    inputs = re.findall(r"partition\d+_args = \[(.*)\]", graphs[0].source)
    assert inputs and order not in ", ".join(inputs).split(", ")


def test_a_frozen_weight_is_not_copied_for_each_replay(graphs, monkeypatch):
    def stand_in(weight, original=frozen.stand_in):
        with weight.rounded.fake_mode:
            return original(weight)

    def static_inputs(count, original=compile_fx.get_static_input_idxs):
        static.extend(found := original(count))
        return found

    static, layer = [], nn.Linear(64, 64, device="cuda").requires_grad_(False)
    layer.weight = frozen.as_parameter(
        frozen.FrozenWeight.of(layer.weight, torch.float16, PLAIN.key)
    )
    monkeypatch.setattr(frozen, "stand_in", stand_in)
    monkeypatch.setattr(compile_fx, "get_static_input_idxs", static_inputs)
    with torch.no_grad():
        replayed(layer)(random(4, 64))
    (half,) = re.findall(r"arg(\d+)_1 = rand_strided\(\(64, 64\).*torch.float16", graphs[0].source)
    assert int(half) in static
