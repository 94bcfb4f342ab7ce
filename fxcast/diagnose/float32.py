"""Why a model gives NaN or infinity in float32 too, where no policy can help."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fxcast.diagnose.outputs import tensors_of
from fxcast.diagnose.probes import Reading, Readings
from fxcast.diagnose.statistics import is_broken
from fxcast.diagnose.tracing import Call


def first_broken(readings: Readings) -> Reading | None:
    return next((x for x in readings.values() if x.op.row and x.result.is_broken), None)


def _given(model: Any, call: Call) -> Iterator[tuple[str, Tensor]]:
    for key, argument in (*enumerate(call.args), *call.kwargs.items()):
        yield from ((f"input {key}", tensor) for tensor in tensors_of(argument))
    if isinstance(owner := getattr(model, "__self__", model), nn.Module):
        state = itertools.chain(owner.named_parameters(), owner.named_buffers())
        yield from ((f"weight {name}", tensor) for name, tensor in state)


def failure(model: Any, call: Call, outputs: list[Tensor], readings: Readings) -> str:
    """Empty if no output is broken."""
    if not is_broken(outputs):
        return ""
    text = "float32 fails too: an output is NaN or infinite without any half."
    broken = [name for name, tensor in _given(model, call) if is_broken(tensor)]
    if (reading := first_broken(readings)) and (row := reading.op.row):
        broken.sort(key=lambda name: not name.startswith(f"weight {reading.module}."))
        text += f" The first op to give one is {row.op} in {reading.module or 'the model itself'}."
    return f"{text} The {broken[0]} already holds one." if broken else text
