"""The kinds of recurrent cell, one a file, and the operands of the calls that run them."""

from fxcast.cells import elman, gru, lstm

CELLS = {cell.name: cell for cell in (lstm.LSTM, gru.GRU, elman.TANH, elman.RELU)}
"""By kind, which is how an op's schema names a cell."""
