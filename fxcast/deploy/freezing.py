"""`freeze`: keep only the half copy of each weight that only half ops read.

Nothing changes until the example has run. After that the weights are converted one by one, and
each is right by itself, so the model works wherever that stops.
"""

import contextlib
import ctypes
import dataclasses
import gc
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from fxcast import formats
from fxcast.analysis import frozen_models
from fxcast.analysis.weight_reads import Kind, Read
from fxcast.deploy import frozen_modules, readers
from fxcast.diagnose.tracing import Call, as_call, policy_for, settled_for
from fxcast.enabled import enable
from fxcast.enabled.entries import session_of
from fxcast.errors import warn
from fxcast.formats import PLAIN, Key
from fxcast.policy import Policy, PolicyOrPath, auto, names, resolve
from fxcast.reporting.records import record_of
from fxcast.runtime import cache, frozen
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import memory

Model = TypeVar("Model", bound=nn.Module)

_MEMORY_GOAL = 1.1
"""Times the bytes of `model.half()`. Tables are rounded only to reach it."""
_SMALLEST_ROUNDED_TABLE = 2**20
"""In bytes. Halving a smaller one is not worth a change of the results."""
_MOST_WEIGHTS_NAMED = 3


def freeze(
    model: Model,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: PolicyOrPath | None = None,
    **fields: Any,
) -> Model:
    """Prepare `model` for inference, in place, and return it.

    A weight that only half ops read is kept once, in half, and its float32 values are released.
    The model still takes and gives float32, eagerly, compiled and under `enable`.

    Args:
        model: a module, which may be compiled, enabled or from `transform`.
        args, kwargs: an example call. Weights that it does not reach stay float32.
        policy, fields: a `Policy`, and fields that override it. By default, the model's own.
    """
    from fxcast.torch_internals.frames import unwrapped

    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze takes a torch.nn.Module, got {model!r:.60}")
    root, call = unwrapped(model), as_call(args, kwargs)
    chosen = _policy(model, root, call, policy, fields)
    with _left_in_eval_mode(root), torch.inference_mode(False):
        keys, notes = _choose(root, readers.find_reads(root, call, chosen), chosen.dtype)
        for note in notes:
            warn(note)
    _prepare(root, frozen_models.Frozen(chosen, notes))
    with torch.inference_mode(False):
        _convert(root, keys, chosen.dtype)
    return model


def _policy(
    model: nn.Module,
    root: nn.Module,
    call: Call,
    given: PolicyOrPath | None,
    fields: dict[str, Any],
) -> Policy:
    record = record_of(root) if readers.is_transformed(root) else None  # type: ignore[arg-type]
    own = record or frozen_models.mark_of(root)
    chosen = resolve(own.policy if own and given is None else policy_for(model, given), fields)
    dtypes = {x.rounded.dtype for x in root.parameters() if isinstance(x, FrozenWeight)}
    if record and record.policy.dtype != auto.AUTO:
        dtypes.add(record.policy.dtype)
    if dtypes and (chosen.dtype == auto.AUTO or (given is None and "dtype" not in fields)):
        chosen = dataclasses.replace(chosen, dtype=next(iter(dtypes)))
    chosen = settled_for(root, chosen, [call])
    for dtype in dtypes - {chosen.dtype}:
        raise ValueError(
            f"this model is already {'transformed' if record else 'frozen'} in "
            f"{names.of_dtype(dtype)}, and cannot be frozen in {names.of_dtype(chosen.dtype)}. "
            "Start again from the float32 model"
        )
    if record and dataclasses.replace(record.policy, dtype=chosen.dtype) != chosen:
        raise ValueError(
            "a module from transform keeps its policy. Leave out policy and its fields"
        )
    return chosen


@contextlib.contextmanager
def _left_in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Unless the block fails."""
    training = [module for module in model.modules() if module.training]
    # A module from `torch.export` refuses, and has its mode in its graph.
    with contextlib.suppress(NotImplementedError):
        model.eval()
    try:
        yield
    except BaseException:
        for module in training:
            module.training = True
        raise


def _format(reads: Sequence[Read]) -> Key:
    """The most wanted one, if all readers can take it. Every kernel reads a plain copy."""
    keys = [read.key for read in reads if read.kind is Kind.HALF]
    is_contested = len(set(keys)) > 1 and any(formats.named(key).is_private for key in keys)
    return PLAIN.key if not keys or PLAIN.key in keys or is_contested else statistics.mode(keys)


def _listed(weights: Sequence[str]) -> str:
    more = len(weights) - _MOST_WEIGHTS_NAMED
    return ", ".join(weights[:_MOST_WEIGHTS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _is_out_of_range(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    largest = frozen.largest(weight.detach())
    return bool(largest.to(dtype).isinf() or 0 < largest < torch.finfo(dtype).smallest_normal)


def _tables_to_round(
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


def _choose(
    model: nn.Module, reads: readers.Reads, dtype: torch.dtype
) -> tuple[dict[int, Key], list[str]]:
    """The format of each weight that is to be frozen, by its `id`, and what the user should know.

    Vectors stay: they are small, and Inductor adds a bias in float32.
    """
    weights = dict(model.named_parameters())
    halved, tables, unread, out_of_range = ([] for _ in range(4))  # type: ignore[var-annotated]
    for name, weight in weights.items():
        if weight.dim() < 2 or not weight.numel() or cache.why_not_cached(weight):
            continue
        kinds = {read.kind for read in reads.get(id(weight), ())}
        if not kinds:
            unread.append(name)
        elif Kind.FLOAT not in kinds and _is_out_of_range(weight, dtype):
            out_of_range.append(name)
        elif Kind.FLOAT not in kinds:
            (tables if Kind.ROWS in kinds else halved).append(name)
    tables, half = _tables_to_round(weights, tables, halved), names.of_dtype(dtype)
    keys = {id(weights[name]): _format(reads[id(weights[name])]) for name in (*halved, *tables)}
    notes = {
        f"freeze leaves {{}} in float32, outside the range of {half}. A half op that reads such "
        "a weight still rounds it: use bfloat16, or add its layer to float_modules.": out_of_range,
        "freeze leaves {} in float32, which the example did not reach. Call it again with an "
        "example that does.": unread,
        f"freeze rounds the embedding {{}} to {half}, which changes the results by that rounding. "
        "float_modules=[torch.nn.Embedding] keeps them, and takes more memory.": tables,
    }
    found = [note.format(_listed(named)) for note, named in notes.items() if named]
    if not keys and not found and not any(type(x) is FrozenWeight for x in weights.values()):
        found.append("freeze found no float32 parameter that only half ops read.")
    return keys, found


def _prepare(model: nn.Module, mark: frozen_models.Frozen) -> None:
    model.requires_grad_(False).zero_grad()
    frozen_modules.add_hooks(model)
    frozen_modules.shadow_methods(model)
    if not readers.is_transformed(model):
        frozen_models.mark(model, mark)
    if (session := session_of(model)) and session.model is model:
        enable(model, **session.options._replace(policy=mark.policy)._asdict())


def _convert(model: nn.Module, keys: dict[int, Key], dtype: torch.dtype) -> None:
    gc.collect()  # The example's graphs refer to the weights, and to themselves.
    places = frozen_modules.places(model)
    # Parameters can be tied by their memory alone. Its address is of use only while it lives.
    twins: dict[object, list[int]] = {}
    for identity in keys:
        weight = getattr(*places[identity][0])
        place = weight.device, weight.data_ptr(), weight.shape, weight.stride()
        twins.setdefault(place, []).append(identity)
    for first, *others in twins.values():
        weight = FrozenWeight.of(getattr(*places[first][0]), dtype, keys[first])
        for identity in (first, *others):
            for module, _ in places[identity]:
                frozen_modules.add_hooks(module)
            frozen_modules.replace(places[identity], weight)
        _return_freed_memory()
    _leave_shared_memory(model)
    _return_freed_memory()


def _leave_shared_memory(model: nn.Module) -> None:
    """A bias would keep alive the whole of cuDNN's buffer, or of a checkpoint's mapped file."""
    by_storage: dict[int | None, list[torch.Tensor]] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
            by_storage.setdefault(memory.storage_id(tensor), []).append(tensor)
    for tensors in by_storage.values():
        storage = tensors[0].untyped_storage()
        is_larger = storage.nbytes() > sum(x.nbytes for x in tensors)
        is_mapped = len(tensors) == 1 and not storage.resizable() and not storage.is_shared()
        for tensor in tensors if is_larger or is_mapped else ():
            if isinstance(tensor, nn.Parameter):
                tensor.data = tensor.detach().clone()


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for the process, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
