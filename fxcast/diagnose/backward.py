"""Follow the gradients from op to op, and find the first op whose backward goes wrong."""

import contextlib
import functools
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from fxcast.analysis.nodes import tensors_in
from fxcast.diagnose import statistics
from fxcast.diagnose.probes import Op, Probes, Reading, Readings
from fxcast.passes.scale_gradients import with_true_gradient
from fxcast.policy import Policy
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import dispatcher

# Flipped ReLU units alone add a few percent.
_WRONG_ERROR = 0.1


class GradientProblem(NamedTuple):
    kind: str
    """One of "overflows", "underflows" and "diverges"."""
    module: str
    op: str
    source: str
    code: str


class GradientProbes(Probes):
    """Its readings are of gradients, in the order of backward. It needs to be closed."""

    is_strict = False

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._hooks = contextlib.ExitStack()
        self._rounded: set[Op] = set()

    def close(self) -> None:
        self._hooks.close()

    def _points(self, wide: Node, narrow: Node) -> tuple[Node, Node | None]:
        return wide, with_true_gradient(narrow)

    def _read(self, index: int, result: Any, rounded: list[Any]) -> None:
        op = self._ops[index]
        for tensor in [] if dispatcher.is_recording_ops() else tensors_in(result):
            if tensor.requires_grad:
                hook = functools.partial(
                    self._note, self._readings, op, self._calls[op], self._module(op)
                )
                self._hooks.callback(tensor.register_hook(hook).remove)
            self._calls[op] += 1

    def _note(self, found: Readings, op: Op, call: int, module: str, grad: Tensor | None) -> None:
        if grad is not None and (summary := statistics.summarize(grad)):
            found.setdefault((op, call), Reading(op, module, summary, 0.0))
            if grad.dtype in HALF_DTYPES:
                self._rounded.add(op)

    def first_problem(self, wide: Readings, narrow: Readings) -> GradientProblem | None:
        consumers: dict[Op, list[Reading]] = {}
        for key, reading in wide.items():
            if key in narrow and (kind := _trouble(reading, narrow[key])):
                users = consumers.get(reading.op, [])[::-1]
                suspects = [user for user in users if user.op.is_half]
                suspects += [reading] * (reading.op in self._rounded and kind != "diverges")
                for op, module, *_ in (*suspects, *users):
                    if op.row:
                        return GradientProblem(kind, module, op.row.op, op.row.source, op.code)
            for operand in reading.op.operands:
                consumers.setdefault(operand, []).append(reading)
        return None


def _trouble(wide: Reading, narrow: Reading) -> str:
    if narrow.result.overflowed(wide.result):
        return "overflows"
    if narrow.result.error(wide.result) <= _WRONG_ERROR:
        return ""
    if narrow.result.norm < wide.result.norm * (1 - _WRONG_ERROR):
        return "underflows"
    # The gradient of a bias before a norm or a softmax is all noise, in float32 too.
    return "diverges" if wide.op.row else ""
