"""File sizes and errors of each way to export a model, at a length other than the example's.

    python -m benchmarks.exported lstm sru loop

Needs `onnx`, `onnxscript` and `onnxruntime`.
"""

import argparse
import copy
import io
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime
import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.export import Dim

import fxcast

_SIZE = 512


class _Loop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.norm = nn.Linear(2 * _SIZE, _SIZE), nn.LayerNorm(_SIZE)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        h, outputs = torch.zeros_like(x[0]), []
        for step in x:
            h = 0.5 * h + 0.5 * self.norm(self.mix(torch.cat([step, h], -1))).tanh()
            outputs.append(h)
        return torch.stack(outputs), h


_MODELS: dict[str, Callable[[], nn.Module]] = {
    "lstm": lambda: nn.LSTM(_SIZE, _SIZE, 2),
    "sru": lambda: fxcast.nn.SRU(_SIZE, _SIZE, 2),
    "loop": _Loop,
}


def _routes(model: nn.Module, x: Tensor) -> Iterator[tuple[str, int, Any]]:
    """Each with the bytes of its file, and its output."""
    example, shapes = torch.randn(4, 2, _SIZE), ({0: Dim("length"), 1: Dim("batch")},)
    torch.save(model.state_dict(), file := io.BytesIO())
    yield "float32 state dict", file.tell(), model(x)[0]
    for kernels in (True, False):
        program = fxcast.export(model, example, dynamic_shapes=shapes, kernels=kernels)
        torch.export.save(program, file := io.BytesIO())
        yield f"kernels={kernels}", len(file.getvalue()), program.module()(x)[0]
    converted: Any = torch.onnx.export(program, verbose=False)
    session = onnxruntime.InferenceSession(data := converted.model_proto.SerializeToString())
    yield "ONNX", len(data), session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=_MODELS)
    torch.manual_seed(0)
    rows, x = [], torch.randn(100, 8, _SIZE)
    for name in parser.parse_args().models:
        model = _MODELS[name]().eval()
        exact = copy.deepcopy(model).double()(x.double())[0]
        for route, size, output in _routes(model, x):
            error = (torch.as_tensor(output) - exact).abs().max() / exact.abs().max()
            rows.append([name, route, f"{size / 1e6:.2f}", f"{error:.0e}"])
    print(tabulate(rows, ["model", "route", "MB", "error"], disable_numparse=True))


if __name__ == "__main__":
    main()
