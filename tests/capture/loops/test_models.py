"""Public models' own loops, through the whole backend, forward and backward."""

import copy

import pytest
import torch
from torch import nn

import fxcast
from tests.capture.helpers import Compiled, assert_near, results_and_gradients

pytestmark = pytest.mark.slow
SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2}


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(inputs_embeds=x, use_cache=False).last_hidden_state


def mamba():
    from transformers import MambaConfig, MambaModel

    return Hidden(MambaModel(MambaConfig(**SIZES, state_size=4, use_associative_scan=False)))


def rwkv():
    from transformers import RwkvConfig, RwkvModel

    return Hidden(RwkvModel(RwkvConfig(**SIZES)))


class ConditionalRandomField(nn.Module):
    """The log of the partition function, for a padded batch."""

    def __init__(self, tags=7):
        super().__init__()
        self.emit = nn.Linear(32, tags)
        self.start, self.end = nn.Parameter(torch.randn(tags)), nn.Parameter(torch.randn(tags))
        self.transitions = nn.Parameter(torch.randn(tags, tags))

    def forward(self, x):
        emissions = self.emit(x).transpose(0, 1)
        mask = torch.arange(len(emissions))[:, None] < len(emissions) - torch.arange(len(x))
        score = self.start + emissions[0]
        for i in range(1, emissions.size(0)):
            paths = score.unsqueeze(2) + self.transitions + emissions[i].unsqueeze(1)
            score = torch.where(mask[i].unsqueeze(1), torch.logsumexp(paths, dim=1), score)
        return torch.logsumexp(score + self.end, dim=1)


@pytest.mark.parametrize("make", [mamba, rwkv, ConditionalRandomField])
def test_one_graph_trains_at_every_length(make):
    model = make().train()
    reference = copy.deepcopy(model).double()
    compiled = Compiled(model, compiler="eager", fullgraph=False)
    for length in (9, 3, 21):
        x = torch.randn(2, length, 32, requires_grad=True)

        def call(x):
            torch._dynamo.mark_dynamic(x, 1)
            return compiled(x)

        found = results_and_gradients(call, model, (x,))
        assert_near(found, results_and_gradients(reference, reference, (x,), torch.float64))
    notes = fxcast.report().notes
    assert len(compiled.graphs) == 1
    assert any("runs as one scan" in note for note in notes)
    assert not any("step by step" in note for note in notes)
