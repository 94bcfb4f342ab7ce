"""Store what users store: `python tests/stored/make.py FOLDER`, with that release importable.

Use the oldest supported torch, whose files every later one opens.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fxcast


class Model(nn.Module):
    """Its graph calls each kind of op, and each module that a graph can name."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 32, bias=False)
        self.lstm, self.cell = nn.LSTM(16, 16, 2), nn.GRUCell(16, 16)
        self.sru = fxcast.nn.SRU(16, 16, 1)
        self.attention, self.convolution = nn.MultiheadAttention(16, 2), nn.Conv1d(3, 3, 1)

    def forward(self, input):
        hidden = self.sru(self.lstm(self.first(input))[0])[0]
        hidden = self.attention(hidden, hidden, hidden, need_weights=False)[0] + hidden
        state = self.cell(self.convolution(hidden)[-1])
        return self.last(state) + (state @ self.last.weight[16:].t()).repeat(1, 2)


def observe(module, input):
    """The output, and the gradient of each parameter by name."""
    output = module(input)
    output = output[0] if isinstance(output, tuple) else output
    names, parameters = zip(*module.named_parameters(), strict=True)
    grad = torch.linspace(-1, 2, output.numel()).view_as(output)
    gradients = torch.autograd.grad(output, parameters, grad)
    return {"output": output.detach(), **dict(zip(names, gradients, strict=True))}


def policy():
    return fxcast.Policy(
        dtype="bf16",
        whitelist=["softmax"],
        float_modules=["head", nn.Conv1d],
        weight_cache="frozen",
        pins=[("décodeur", "linear", "", "measured")],
    )


def main(folder):
    torch.manual_seed(0)
    model, input = Model(), torch.randn(5, 3, 8)
    options = {"float16": {}, "bfloat16": {"dtype": "bfloat16"}, "no_kernels": {"kernels": False}}
    modules = {
        name: fxcast.transform(torch.fx.symbolic_trace(model), **fields)
        for name, fields in options.items()
    }
    modules["sru"] = fxcast.nn.SRU(8, 6, 2, bidirectional=True, layer_norm=True)
    for name, module in modules.items():
        torch.save(module, folder / f"{name}.pt")
    torch.save(policy(), folder / "policy.pt")
    torch.save(fxcast.report(modules["float16"]), folder / "report.pt")

    program = torch.export.export(modules["float16"], (input,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of this machine.
    torch.export.save(program, folder / "exported.pt2")
    modules["exported"] = program.module()
    expected = {name: observe(module, input) for name, module in modules.items()}
    torch.save({"input": input, **expected}, folder / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
