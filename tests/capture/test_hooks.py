import functools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fxcast.backend import fxcast
from tests.capture.helpers import Compiled, Wrapper, assert_matches_torch
from tests.marks import needs_torchscript
from tests.programs import compiled, error, net, rows


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 7)

    def forward(self, input):
        return self.lstm(input)[0]


def in_a_loop(module, input):
    for _ in range(2):
        input = module(input)[0]
    return input


def test_other_backends_still_refuse_recurrent_modules():
    module, input = nn.GRU(5, 7), torch.randn(4, 3, 5)
    Compiled(module, "eager")(input)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(module, backend="eager", fullgraph=True)(input)


def test_other_backends_keep_torchs_own_functions():
    graphs, module = [], nn.GRU(5, 7)
    with torch._dynamo.config.patch(allow_rnn=True):
        torch.compile(module, backend=lambda gm, _: graphs.append(gm) or gm)(torch.randn(4, 3, 5))
    assert torch.gru in [node.target for node in graphs[0].graph.nodes]


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_and_eager_code_are_unchanged():
    module, input = Encoder(), torch.randn(4, 3, 5)
    before = module(input)
    Compiled(module, "eager")(input)
    torch.testing.assert_close(module(input), before, rtol=0, atol=0)
    torch.testing.assert_close(torch.jit.script(module)(input), before, rtol=0, atol=0)


@pytest.mark.parametrize("bare", [False, True])
def test_a_frame_that_another_backend_skips_stays_ours(bare):
    model = nn.GRU(5, 5) if bare else Wrapper(nn.GRU(5, 5), in_a_loop)
    other, ours = torch.compile(model, backend="eager"), Compiled(model, "eager", fullgraph=False)
    input, frames = torch.randn(4, 3, 5), torch._dynamo.utils.counters["frames"]
    other(input)
    ours(input)
    traced = frames["total"]
    torch.testing.assert_close(other(input), model(input), rtol=0, atol=0)
    assert frames["total"] == traced
    ours(torch.randn(6, 3, 5))
    assert ours.count("gru") == (2 if bare else 4)


def test_a_frame_skipped_before_fxcast_was_loaded_is_captured():
    script = """
import sys, torch
module, input, graphs = torch.nn.GRU(5, 7), torch.randn(4, 3, 5), []
torch.compile(module, backend="eager")(input)
from fxcast.backend import fxcast
options = {"compiler": lambda graph, *args, **kwargs: graphs.append(graph) or graph}
torch.compile(module, backend=fxcast, options=options)(input)
assert "fxcast.gru" in graphs[0].code and "sru" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("bare", [False, True])
def test_a_call_with_a_bad_argument_does_not_end_capture(bare):
    model = nn.GRU(5, 5) if bare else Wrapper(nn.GRU(5, 5), in_a_loop)
    compiled = Compiled(model, "eager", fullgraph=False)
    with pytest.raises(RuntimeError, match="must be equal to input_size"):
        compiled(torch.randn(4, 3, 6))
    compiled(torch.randn(4, 3, 5))
    assert compiled.count("gru") == (1 if bare else 2)


def test_a_partial_of_the_backend_captures():
    module = nn.GRU(5, 7)
    backend = functools.partial(fxcast, options={"compiler": "eager"})
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    assert_matches_torch(compiled, module, torch.randn(4, 3, 5))


def test_capture_under_ddp(process_group):
    model = Wrapper(nn.GRU(5, 5), in_a_loop)
    compiled = Compiled(nn.parallel.DistributedDataParallel(model), fullgraph=False)
    assert_matches_torch(compiled, model, torch.randn(4, 3, 5))
    assert compiled.count("gru") == 2


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_call_under_a_dispatch_mode_does_not_end_mixed_precision(is_warm):
    model, x = net(lambda self, x: self.fc(x)), rows()
    wrapped = compiled(model)
    if is_warm:
        wrapped(x)
    with FlopCounterMode(display=False):
        wrapped(x)
    assert 1e-5 < error(wrapped(x), model(x)) < 5e-3
