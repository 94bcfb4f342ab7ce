"""`freeze`: keep only the half copy of each weight that only half ops read.

Nothing changes until the example has run. After that the weights are converted one by one, and
each is right by itself, so the model works wherever that stops.
"""

import contextlib
import ctypes
import dataclasses
import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxcast.analysis import frozen_models
from fxcast.deploy import choice, frozen_modules, no_training, readers
from fxcast.diagnose.tracing import Call, as_call, policy_for, settled_for
from fxcast.enabled import enable
from fxcast.enabled.entries import session_of
from fxcast.errors import warn
from fxcast.formats import Key
from fxcast.policy import Policy, PolicyOrPath, auto, names, resolve
from fxcast.policy.frozen import Frozen
from fxcast.reporting.records import record_of
from fxcast.runtime.frozen import FrozenWeight
from fxcast.torch_internals import memory

Model = TypeVar("Model", bound=nn.Module)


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
    with _left_in_eval_mode(root):
        keys, chosen, notes = choice.choose(root, call, chosen)
        for note in notes:
            warn(note)
    _prepare(root, Frozen(chosen, notes))
    with torch.inference_mode(False), frozen_modules.aliases_following(root):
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
    inherited = (own.policy if own else policy_for(model, None)) if given is None else given
    chosen = resolve(inherited, fields)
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
    if own and not record and _float_rules(chosen) - _float_rules(own.policy):
        warn(
            "This model is already frozen, and a new rule saves only the weights that are still "
            "float32. To keep the values of others, freeze the float32 model."
        )
    return chosen


def _float_rules(policy: Policy) -> set[object]:
    return {*policy.float_modules, *policy.blacklist, *policy.pins}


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


def _prepare(model: nn.Module, mark: Frozen) -> None:
    model.requires_grad_(False).zero_grad()
    frozen_modules.adapt(model)
    no_training.refuse(model)
    if not readers.is_transformed(model):
        frozen_models.mark(model, mark)
    if (session := session_of(model)) and session.model is model:
        enable(model, **session.options._replace(policy=mark.policy)._asdict())


def _convert(model: nn.Module, keys: dict[int, Key], dtype: torch.dtype) -> None:
    gc.collect()  # The example's graphs refer to the weights, and to themselves.
    places = frozen_modules.places(model)
    twins, storages, was_mapped = dict[object, list[int]](), set(), False
    for identity in keys:
        weight = getattr(*places[identity][0])
        # Parameters can be tied by their memory alone.
        place = weight.device, weight.data_ptr(), weight.shape, weight.stride()
        twins.setdefault(place, []).append(identity)
        storages.add(memory.storage_id(weight))
        was_mapped |= _is_mapped(weight)
    for first, *others in twins.values():
        weight = FrozenWeight.of(getattr(*places[first][0]), dtype, keys[first])
        for identity in (first, *others):
            for module, _ in places[identity]:
                frozen_modules.adapt(module)
            frozen_modules.replace(places[identity], weight)
        _return_freed_memory()
    # A bias would keep alive the whole of cuDNN's buffer, or of a checkpoint's mapped file.
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (Tensor, nn.Parameter) and (storage := memory.storage_id(tensor)):
            is_part = storage in storages and tensor.nbytes < tensor.untyped_storage().nbytes()
            if is_part or (was_mapped and _is_mapped(tensor)):
                tensor.data = tensor.detach().clone()


def _is_mapped(tensor: Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def _return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for the process, until it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
