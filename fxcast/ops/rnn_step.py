"""`fxcast::rnn_step`: `rnn_layer` for a single step, as compiled code calls it in inference.

It takes the tensors of a cell as they are, and gives only the next state. For a small cell, the
views and results that `rnn_layer` needs beside those would cost more than the step.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxcast.cells.layer import Layer
from fxcast.ops import dispatch, library, rnn_layer
from fxcast.ops.rnn_checks import check_layer
from fxcast.torch_internals import aten

Tensors = Sequence[Tensor]


def _as_layer(kind: str, input: Tensor, state: Tensors, weights: Tensors, biases: Tensors) -> Layer:
    return Layer(kind, input, None, state, weights, biases).as_sequence()


def _by_layer(*args: Any) -> list[Tensor]:
    _, *last = rnn_layer.run(_as_layer(*args[:5]), args[5])
    return [aten.reshape_temporary(x, x.shape[1:]) for x in last]


def _fill(device: str, results: Tensors, *args: Any) -> None:
    kind, input, state, _, biases, rounded = args
    layer = Layer(kind, input, None, state, rounded, biases)
    # The output of a step is its hidden state.
    dispatch.run("rnn", "forward", device, input.dtype, layer, [results[0], *results], None)


rnn_step = library.primitive(
    "rnn_step(str kind, Tensor input, Tensor[] state, Tensor[] weights, Tensor[] biases, "
    "Tensor[] rounded) -> Tensor[]",
    lambda device, *args: _by_layer(*args),
    lambda kind, input, state, *_: [part.new_empty(part.shape) for part in state],
    lambda *args: check_layer(_as_layer(*args[:5])._replace(weights=args[5]), args[3]),
)
"""`input` and each part of `state` are `[batch, size]`."""
library.add_filler(rnn_step, _fill)
library.differentiate(rnn_step, _by_layer, _by_layer)
