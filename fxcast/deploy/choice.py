"""Which weights `freeze` converts, to which format, and what it has to say of the others."""

import dataclasses
import glob
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from fxcast import formats
from fxcast.analysis.weight_reads import Kind, Read
from fxcast.deploy import readers
from fxcast.diagnose.tracing import Call
from fxcast.formats import PLAIN, Key
from fxcast.policy import Policy, names
from fxcast.runtime import cache, frozen
from fxcast.runtime.frozen import FrozenWeight

_MEMORY_GOAL = 1.1
"""Times the bytes of `model.half()`. Tables are rounded only to reach it."""
_SMALLEST_ROUNDED_TABLE = 2**20
"""In bytes. Halving a smaller one is not worth a change of the results."""
_MOST_WEIGHTS_NAMED = 3
_OUT_OF_RANGE = "freeze leaves {} in float32, outside the range of {}."
_UNREAD = (
    "freeze leaves {} in float32, which the example did not reach. Call it again with an example "
    "that does."
)
_ROUNDED_TABLE = (
    "freeze rounds the embedding {} to {}, which changes the results by that rounding. "
    "float_modules=[torch.nn.Embedding] keeps them, and takes more memory."
)


class Choice(NamedTuple):
    keys: dict[int, Key]
    """The format of each weight that is to be frozen, by its `id`."""
    policy: Policy
    notes: list[str]


def _format(reads: Sequence[Read]) -> Key:
    """The most wanted one, if all readers can take it. Every kernel reads a plain copy."""
    keys = [read.key for read in reads if read.kind is Kind.HALF]
    is_contested = len(set(keys)) > 1 and any(formats.named(key).is_private for key in keys)
    return PLAIN.key if not keys or PLAIN.key in keys or is_contested else statistics.mode(keys)


def _listed(weights: Sequence[str]) -> str:
    more = len(weights) - _MOST_WEIGHTS_NAMED
    return ", ".join(weights[:_MOST_WEIGHTS_NAMED]) + (f" and {more} more" if more > 0 else "")


def is_out_of_range(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    largest = frozen.largest(weight.detach())
    return bool(largest.to(dtype).isinf() or 0 < largest < torch.finfo(dtype).smallest_normal)


def tables_to_round(
    weights: Mapping[str, torch.Tensor], tables: Sequence[str], halved: Sequence[str]
) -> list[str]:
    """The largest, until the memory goal is reached. Rounding a lookup changes the results."""
    floats = {name: x for name, x in weights.items() if x.dtype == torch.float32}
    wide = (x for name, x in floats.items() if name not in halved and type(x) is not FrozenWeight)
    excess = sum(x.numel() for x in wide)
    allowed = (_MEMORY_GOAL - 1) * sum(x.numel() for x in floats.values())
    chosen = []
    for name in sorted(tables, key=lambda name: -weights[name].numel()):
        if excess > allowed and weights[name].nbytes >= _SMALLEST_ROUNDED_TABLE:
            chosen.append(name)
            excess -= weights[name].numel()
    return chosen


def _matrices(model: nn.Module) -> dict[str, torch.Tensor]:
    """Vectors stay: they are small, and Inductor adds a bias in float32.

    So do a script's weights, since TorchScript cannot hold a frozen one.
    """
    scripts = (x for x in model.modules() if isinstance(x, torch.jit.ScriptModule))
    scripted = {id(x) for script in scripts for x in script.parameters(recurse=False)}
    weights = ((name, x) for name, x in model.named_parameters() if id(x) not in scripted)
    return {name: x for name, x in weights if not cache.why_not_cached(x) and x.dim() > 1}


def _with_float_layers(model: nn.Module, policy: Policy, weights: Sequence[str]) -> Policy:
    """A half op would round these weights to infinity. No rule can name just a model's own."""
    layers = dict.fromkeys(name.rpartition(".")[0] for name in weights)
    is_one_layer = next(model.children(), None) is None
    rules = [glob.escape(layer) or type(model) for layer in layers if layer or is_one_layer]
    return dataclasses.replace(policy, float_modules=(*policy.float_modules, *rules))


def choose(model: nn.Module, call: Call, policy: Policy) -> Choice:
    weights, reads = _matrices(model), readers.find_reads(model, call, policy)
    out_of_range = [
        name
        for name, weight in weights.items()
        if any(read.kind is not Kind.FLOAT for read in reads.get(id(weight), ()))
        and is_out_of_range(weight, policy.dtype)
    ]
    huge = [name for name in out_of_range if frozen.largest(weights[name].detach()) > 1]
    if huge and not readers.is_transformed(model):
        policy = _with_float_layers(model, policy, huge)
        reads = readers.find_reads(model, call, policy)
    kinds = {name: {x.kind for x in reads.get(id(weight), ())} for name, weight in weights.items()}
    unread = [name for name in weights if not kinds[name]]
    candidates = (name for name in weights if kinds[name] and name not in out_of_range)
    unrounded = {name: kinds[name] - {Kind.HALF, Kind.ROUNDED_ROWS} for name in candidates}
    halved = [name for name, own in unrounded.items() if not own]
    tables = [name for name, own in unrounded.items() if own == {Kind.ROWS}]
    tables = tables_to_round(dict(model.named_parameters()), tables, halved)
    keys = {id(weights[name]): _format(reads[id(weights[name])]) for name in (*halved, *tables)}
    cases = (_OUT_OF_RANGE, out_of_range), (_UNREAD, unread), (_ROUNDED_TABLE, tables)
    half = names.of_dtype(policy.dtype)
    notes = [note.format(_listed(named), half) for note, named in cases if named]
    if not (keys or notes or any(isinstance(x, FrozenWeight) for x in model.parameters())):
        notes.append("freeze found no float32 parameter that only half ops read.")
    return Choice(keys, policy, notes)
