"""Models to export, and a comparison with the float64 model at sizes other than the example's."""

import copy
import io

import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils import _pytree

import fxcast

LENGTH, BATCH = Dim("length"), Dim("batch")
FREE = ({0: LENGTH, 1: BATCH},)
SIZES = [(9, 4), (2, 1), (1, 2)]
X = torch.randn(6, 3, 16)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4)).eval()


class Net(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class Packing(nn.Module):
    def __init__(self, rnn, outputs):
        super().__init__()
        self.embedding, self.rnn, self.head = nn.Embedding(50, 16), rnn, nn.Linear(outputs, 5)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embedding(tokens), lengths, enforce_sorted=False)
        output, state = self.rnn(packed)
        return self.head(pad_packed_sequence(output, padding_value=0.5)[0]), state


def leaky(self, x):
    h, outputs = torch.zeros_like(x[0]), []
    for step in x:
        h = 0.9 * h + self.norm(self.mix(torch.cat([step, h], -1))).tanh()
        outputs.append(h)
    return torch.stack(outputs)


def first_step_apart(self, x):
    h, outputs = None, []
    for t in range(x.shape[0]):
        h = x[t].tanh() if h is None else self.mix(h)[:, [*range(15, -1, -1)]].tanh() + x[t]
        outputs.append(h)
    return torch.stack(outputs)


def decoder(self, x):
    """No rows, a lookup in the step, and a cell that reads its own output."""
    h, outputs = x.mean(0), []
    for t in range(x.shape[0]):
        h = self.cell(self.embedding(torch.full((x.shape[1],), t) % 7) + h, h)
        outputs.append(self.head(h))
    return torch.stack(outputs, 1)


MODELS = {
    "lstm": lambda: nn.LSTM(16, 8, 2, bidirectional=True),
    "gru": lambda: nn.GRU(16, 8),
    "projected": lambda: nn.LSTM(16, 8, proj_size=4),
    "sru": lambda: fxcast.nn.SRU(16, 8, 1, bidirectional=True, rescale=True),
    "loop": lambda: Net(leaky, mix=nn.Linear(32, 16), norm=nn.LayerNorm(16)),
    "first step apart": lambda: Net(first_step_apart, mix=nn.Linear(16, 16)),
    "decoder": lambda: Net(
        decoder, embedding=nn.Embedding(7, 16), cell=nn.GRUCell(16, 16), head=nn.Linear(16, 4)
    ),
    "packed": lambda: Packing(nn.LSTM(16, 8, bidirectional=True), 16),
}


def inputs_for(model, length=6, batch=3):
    if isinstance(model, Packing):
        return torch.randint(50, (length, batch)), torch.randint(1, length + 1, (batch,))
    return (torch.randn(length, batch, 16),)


def exported(model, **fields):
    shapes = (*FREE, {0: BATCH}) if isinstance(model, Packing) else FREE
    return fxcast.export(model, inputs_for(model), dynamic_shapes=shapes, **fields)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def assert_matches(run, model, sizes=SIZES, tolerance=3e-3):
    reference = copy.deepcopy(model).double()
    for size in sizes:
        inputs = inputs_for(model, *size)
        wanted = reference(*(x.double() if x.is_floating_point() else x for x in inputs))
        pairs = zip(_pytree.tree_leaves(run(*inputs)), _pytree.tree_leaves(wanted), strict=True)
        for got, expected in pairs:
            got = torch.as_tensor(got)
            assert (got.dtype, got.shape) == (torch.float32, expected.shape)
            assert (got - expected).abs().max() <= tolerance * expected.abs().max()


def half_names(program):
    return {name for name, x in program.state_dict.items() if x.element_size() == 2}


def namespaces(program):
    graphs = (module.graph for module in program.graph_module.modules())
    return {getattr(node.target, "namespace", None) for x in graphs for node in x.nodes} - {None}
