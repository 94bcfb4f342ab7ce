"""A state that starts as None, where all that reads it is one of torch's cells.

Those take None for zeros, so the loop can start from zeros and needs no first step of its own.
"""

from typing import Any

import torch
from torch import nn

from fxcast.capture.loops import dynamo, trees
from fxcast.capture.loops.attempts import Misfit
from fxcast.capture.loops.body import Body
from fxcast.capture.loops.dynamo import Symbolic, Variable, emit, fake, symbolic
from fxcast.reporting.unrolled import Reason

_CELLS = {cell.forward.__code__ for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)}


class Unset(Symbolic):
    """None at the first step, and `state` at the others."""

    kind = object

    def __init__(self, body: Body, zeros: Variable, state: Variable) -> None:
        super().__init__()
        self.body, self.zeros, self.state = body, zeros, state

    def misfit(self) -> Misfit:
        return self.body.early_misfit(Reason.STATE)


def _tensors_in(state: Variable) -> list[Variable]:
    branch = trees.branch_of(state)
    return branch.children if branch and branch.kind is tuple else [state]


def zeros_like(body: Body, state: Variable) -> Variable | None:
    """Made before the loop. None unless `state` is a tensor or a tuple of them."""
    if not all(map(dynamo.is_plain_tensor, tensors := _tensors_in(state))):
        return None
    with body.outside():
        examples = map(fake, tensors)
        zeros = [emit(torch.zeros, (*x.shape,), dtype=x.dtype, device=x.device) for x in examples]
    return branch.holding(zeros) if (branch := trees.branch_of(state)) else zeros[0]


def open_in_cell(tx: Any) -> None:
    """As a frame starts."""
    if tx.f_code in _CELLS and symbolic(unset := tx.symbolic_locals.get("hx"), Unset):
        dtype = tx.symbolic_locals["input"].dtype
        if all(tensor.dtype == dtype for tensor in _tensors_in(unset.state)):
            tx.symbolic_locals["hx"] = unset.state
