"""`fxcast::rnn_step`: `rnn_layer` for a single step, as compiled code calls it in inference.

It takes the tensors of a cell as they are, and gives only the next state. For a small cell, the
views and results that `rnn_layer` needs beside those would cost more than the step.
"""

from typing import Any

from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.cells.layer import Layer
from fxcast.kernels.cpu import direct
from fxcast.ops import library, rnn_layer
from fxcast.ops.rnn_checks import check_layer
from fxcast.torch_internals import aten


def _as_layer(kind: str, input: Tensor, state: Tensors, weights: Tensors, biases: Tensors) -> Layer:
    return Layer(kind, input[None], None, [part[None] for part in state], weights, biases)


def _by_layer(*args: Any) -> list[Tensor]:
    _, *last = rnn_layer.run(_as_layer(*args[:5]), args[5])
    return [aten.reshape_temporary(x, x.shape[1:]) for x in last]


def _fill(device: str, results: Tensors, *args: Any) -> None:
    aten.copy_all(results, _by_layer(*args))


rnn_step = library.primitive(
    "rnn_step(str kind, Tensor input, Tensor[] state, Tensor[] weights, Tensor[] biases, "
    "Tensor[] rounded) -> Tensor[]",
    lambda device, *args: _by_layer(*args),
    lambda kind, input, state, *_: [part.new_empty(part.shape) for part in state],
    lambda *args: check_layer(_as_layer(*args[:5])._replace(weights=args[5]), args[3]),
)
"""`input` and each part of `state` are `[batch, size]`."""
library.add_filler(rnn_step, _fill, direct.rnn_step)
library.differentiate(rnn_step, _by_layer, _by_layer)
