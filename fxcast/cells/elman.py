"""The plain RNN, with either of its activations."""

from fxcast.cells.cell import Cell

TANH = Cell("rnn_tanh", lambda input, hidden, _: [(input + hidden).tanh()], gates=1, saves=1)
RELU = Cell("rnn_relu", lambda input, hidden, _: [(input + hidden).relu()], gates=1, saves=1)
