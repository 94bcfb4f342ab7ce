"""apex.amp's training interface, on top of `enable`.

Backward scales its own gradients, so no loss is multiplied. What is left of apex's loss scalers
is that they skip a bad step, and the state that checkpoints hold for them.
"""

import collections
import contextlib
import dataclasses
import math
import types
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxcast.amp._decorators import disable_casts
from fxcast.amp._eager import Settings, session
from fxcast.amp._enabling import enable_all, outermost
from fxcast.amp._missing import missing
from fxcast.amp._registration import start_casting
from fxcast.enabled import disable
from fxcast.errors import unknown
from fxcast.runtime.casts import HALF_DTYPES

_LEVELS = ("O0", "O1", "O2", "O3")
_PREFIX = "loss_scaler"


@dataclasses.dataclass
class _Scaler:
    loss_scale: float
    """Never applied. It is handed back, so that apex could resume from the checkpoint."""
    unskipped: int = 0


@dataclasses.dataclass
class Training:
    """What every `initialize` so far has set up."""

    scalers: list[_Scaler] = dataclasses.field(default_factory=list)
    verbose: bool = True
    guards_others: bool = False
    """Whether an optimizer that is not in `guards` skips a bad step."""
    guards: MutableMapping[Optimizer, bool] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )


def _first_scale(loss_scale: Any) -> float:
    """The scale that apex would start from. Command lines give numbers as text."""
    if loss_scale is None or str(loss_scale).strip().lower() == "dynamic":
        return 2.0**16
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(loss_scale) < math.inf:
            return float(loss_scale)
    raise ValueError(
        f'loss_scale must be "dynamic" or a positive number, got {loss_scale!r}. fxcast needs '
        "no loss scale, so you can leave it out"
    )


def _start_training(optimizers: Any, loss_scale: Any, guards: bool, losses: int) -> Training:
    """A call without optimizers, as for a teacher model, takes nothing from an earlier one."""
    scalers = [_Scaler(_first_scale(loss_scale)) for _ in range(losses)]
    training = session.training = session.training or Training()
    if optimizers and losses:
        training.scalers.clear()
    training.scalers += scalers[len(training.scalers) :]
    training.guards_others |= guards
    training.guards.update(dict.fromkeys(_as_list(optimizers), guards))
    return training


@dataclasses.dataclass(frozen=True, eq=False)
class Handle(Settings):
    """What `init()` returns."""

    def is_active(self) -> bool:
        """As in apex.amp: true until `reset()`, or the next `init()`."""
        return session.handle is self

    def scale_loss(self, loss: Tensor, optimizer: Any) -> contextlib.AbstractContextManager[Tensor]:
        return scale_loss(loss, optimizer)

    def disable_casts(self) -> Any:
        return disable_casts()

    def __getattr__(self, name: str) -> Any:
        raise missing(name)


def init(
    enable_caching: bool = True,
    verbose: bool = False,
    *,
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    allow_banned: bool = False,
) -> Handle:
    """Make the rules cast their arguments in eager code too. Half is float16.

    With `enable_caching`, parameters are cast through the weight cache. With `verbose`, each cast
    is printed. The rest is for apex's scripts: no op is banned, and no loss scale is needed.
    """
    handle = Handle(enable_caching, verbose)
    _first_scale(loss_scale)
    _start_training(None, loss_scale, guards=enabled, losses=int(enabled))
    if enabled:
        start_casting(handle)
    else:
        session.handle = None
    return handle


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _half_dtype(opt_level: str, cast_model_type: Any) -> torch.dtype | None:
    """None for training in float32."""
    if opt_level not in _LEVELS:
        raise unknown("opt_level (the letter O, then a digit)", opt_level, _LEVELS)
    if cast_model_type in HALF_DTYPES:
        return cast_model_type
    if cast_model_type in (None, False) or (cast_model_type, opt_level) == (torch.float32, "O0"):
        return None if opt_level == "O0" else torch.float16
    raise ValueError(
        f"cast_model_type={cast_model_type!r} cannot be honoured at {opt_level}. Give "
        'torch.float16 or torch.bfloat16, or opt_level="O0" for float32'
    )


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """`fxcast.enable` for each model, at any level but O0. Returns what it was given, as apex does.

    Parameters and batch norm's statistics stay float32 at every level, so `master_weights` and
    `keep_batchnorm_fp32` have nothing to choose. A model that is enabled already keeps its options.
    """
    given = models if optimizers is None else (models, optimizers)
    if not enabled:
        _start_training(optimizers, None, guards=False, losses=0)
        return given
    if not all(isinstance(model, nn.Module) for model in _as_list(models) or [models]):
        raise TypeError(f"models must be a module or a list of modules, got {models!r:.60}")
    _optimizers(optimizers)
    dtype = _half_dtype(str(opt_level).strip().upper(), cast_model_type)
    if cast_model_outputs not in (None, torch.float32):
        raise ValueError(
            f"cast_model_outputs={cast_model_outputs} cannot be honoured: outputs keep their "
            f"dtype. Leave it out, and write output.to({cast_model_outputs})"
        )
    if str(keep_batchnorm_fp32) not in ("None", "True", "False"):
        raise unknown("keep_batchnorm_fp32", keep_batchnorm_fp32, ("True", "False"))
    is_dynamic = str(loss_scale).strip().lower() == "dynamic"
    training = _start_training(optimizers, loss_scale, bool(dtype) or is_dynamic, num_losses)
    training.verbose = verbosity > 0
    if dtype is None:
        for model in outermost(_as_list(models)):
            disable(model)
    else:
        enable_all(_as_list(models), {"dtype": dtype} if cast_model_type else {})
    if patch_torch_functions and session.handle is None:
        start_casting(Handle(enable_caching=True, verbose=False))
    return given


def _optimizers(given: Any) -> list[Optimizer]:
    optimizers = _as_list(given)
    if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise TypeError(f"optimizers must be an optimizer or a list of them, got {given!r:.60}")
    return optimizers


def _training() -> Training:
    if session.training is None:
        raise RuntimeError(
            "call amp.initialize(model, optimizer) first. With fxcast.enable or torch.compile, "
            "loss.backward() is all that is needed, and there is no state to save"
        )
    return session.training


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The optimizer's parameters, which are the float32 masters."""
    for group in optimizer.param_groups:
        yield from group["params"]


def _are_finite(optimizers: list[Optimizer]) -> bool:
    grads = [x.grad for each in optimizers for x in master_params(each) if x.grad is not None]
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    largest = torch.nn.utils.get_total_norm([x for x in dense if x.numel()], math.inf)
    return bool(largest.isfinite())


_skipping = weakref.WeakSet[Optimizer]()


def _skip_next_step(optimizer: Optimizer, verbose: bool) -> None:
    original, attributes = optimizer.step, vars(optimizer)
    is_own = "step" in attributes

    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self not in _skipping:  # A scheduler has wrapped this function meanwhile.
            return original(*args, **kwargs)
        _skipping.remove(self)
        if verbose:
            print("Gradient overflow. Skipping step.")
        if attributes["step"] is skip:
            del attributes["step"]
            attributes.update({"step": original} if is_own else {})
        return None

    _skipping.add(optimizer)
    attributes["step"] = skip = types.MethodType(step, optimizer)


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Gives `loss` as it is. If a gradient is then not finite, the optimizers skip their next step.

    With `delay_unscale` or `delay_overflow_check`, that check is left to a later block.
    """
    training, optimizers = _training(), _optimizers(optimizers)
    if training.scalers and not 0 <= loss_id < len(training.scalers):
        raise ValueError(f"loss_id={loss_id} needs amp.initialize(..., num_losses={loss_id + 1})")
    yield loss
    guarded = [x for x in optimizers if training.guards.get(x, training.guards_others)]
    if not guarded or delay_unscale or delay_overflow_check:
        return
    scaler, are_finite = training.scalers[loss_id], _are_finite(guarded)
    scaler.unskipped = scaler.unskipped + 1 if are_finite else 0
    for optimizer in guarded:
        if not are_finite and optimizer not in _skipping:
            _skip_next_step(optimizer, training.verbose)


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """In apex's format: `{"loss_scaler0": {"loss_scale": ..., "unskipped": ...}}`."""
    destination = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_training().scalers):
        destination[f"{_PREFIX}{index}"] = dataclasses.asdict(scaler)
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Load what `state_dict` or apex saved, whatever its number of losses."""
    training, loaded = _training(), {}
    for key, state in state_dict.items():
        index = str(key).removeprefix(_PREFIX)
        if not (index.isdigit() and isinstance(state, Mapping) and "loss_scale" in state):
            raise RuntimeError(
                f"amp.load_state_dict got the unexpected entry {key!r}. Give it what "
                'amp.state_dict() returned, such as checkpoint["amp"]'
            )
        loaded[int(index)] = _Scaler(float(state["loss_scale"]), int(state.get("unskipped", 0)))
    training.scalers[:] = [loaded.get(index, own) for index, own in enumerate(training.scalers)]
