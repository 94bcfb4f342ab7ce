"""Handwritten loops for the tests of scans."""

import torch
from torch import nn

import fxcast
from fxcast.ops import scan
from tests.programs import error, net


def looping(step, **members):
    """A model that calls `step(self, h, x)` for each row. It gives the next state and an output."""

    def forward(self, inputs):
        hidden, outputs = inputs.new_zeros(inputs.shape[1], 16, dtype=self.fc.weight.dtype), []
        for input in inputs:
            hidden, output = step(self, hidden, input)
            outputs.append(output)
        return torch.stack(outputs), hidden

    return net(forward, **members)


def elman_step(self, h, x):
    h = (self.fc(x) + self.recur(h)).tanh()
    return h, h


def elman():
    return looping(elman_step, recur=nn.Linear(16, 16, bias=False))


def steps(count=5, **options):
    return torch.randn(count, 3, 16, **options)


class Recorder:
    """A compiler that keeps its graphs, and runs them as they are."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, examples):
        self.graphs.append(module)
        return module.forward

    def scans(self):
        nodes = (node for module in self.graphs for node in module.graph.nodes)
        return [node for node in nodes if node.target is scan.call]

    def ops_in_step(self):
        """The ops that run at each step of the only scan."""
        (node,) = self.scans()
        graph = scan.step_of(node.args[0]).body.graph
        return [str(x.target).split(".")[1] for x in graph.nodes if hasattr(x.target, "namespace")]


def is_one_scan():
    report = fxcast.report()
    return report.graphs == 1 and report.lowered_ops.get("loop") == 1


def gradients(model, call, input, loss=lambda output, last: output.sum(), **options):
    input = input.clone().requires_grad_()
    return torch.autograd.grad(loss(*call(input)), [input, *model.parameters()], **options)


def assert_close(actual, expected, tolerance=5e-3):
    for got, want in zip(actual, expected, strict=True):
        assert got.dtype == want.dtype and error(got, want) <= tolerance
