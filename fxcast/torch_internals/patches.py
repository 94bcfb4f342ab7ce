"""Changes to torch's own objects. Each checks what it relies on, and can be taken back."""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from fxcast.errors import warn
from fxcast.locks import fork_safe_lock

known: dict[str, "Patch"] = {}
_lock = fork_safe_lock()


@dataclasses.dataclass(eq=False)
class Patch:
    name: str
    without: str
    """What the user loses if it steps aside."""
    apply: Callable[[contextlib.ExitStack], object]
    """Makes the change, and leaves on the stack what takes it back."""
    relies_on: Sequence[str] = ()
    """Paths as `pkgutil.resolve_name` takes them."""

    def __post_init__(self) -> None:
        self.obstacle = ""
        self._undo: contextlib.ExitStack | None = None
        self._holders = 0
        known[self.name] = self

    @property
    def state(self) -> str:
        if self.obstacle:
            return f"stepped aside: {self.obstacle}"
        return "in place" if self._undo else "applied when needed"

    def _try(self) -> bool:
        """Whether an obstacle came to light just now."""
        if self._undo or self.obstacle:
            return False
        try:
            for path in self.relies_on:
                pkgutil.resolve_name(path)
            with contextlib.ExitStack() as undo:
                self.apply(undo)
                self._undo = undo.pop_all()
        except (ImportError, AttributeError, TypeError) as error:
            self.obstacle = str(error)
        return bool(self.obstacle)

    def remove(self) -> None:
        with _lock:
            undo, self._undo = self._undo, None
            if undo:
                undo.close()

    def check(self) -> None:
        """Find out whether it can be applied, and leave it as it is."""
        with _lock:
            if not self._undo:
                self._try()
                self.remove()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """In place for as long as any thread is inside such a block."""
        with _lock:
            install(self)
            self._holders += 1
        try:
            yield
        finally:
            with _lock:
                self._holders -= 1
                if not self._holders:
                    self.remove()


def install(*patches: Patch) -> None:
    """Those that cannot be applied step aside for good, with one warning."""
    with _lock:
        failed = [patch for patch in patches if patch._try()]
    if failed:
        losses = ", and ".join(dict.fromkeys(patch.without for patch in failed))
        causes = "; ".join(dict.fromkeys(patch.obstacle for patch in failed))
        warn(
            f"fxcast lacks a hook point that it needs, so {losses}. This is torch "
            f"{torch.__version__}: use releases that fxcast supports. Cause: {causes}"
        )


def replace(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def wrap(undo: contextlib.ExitStack, path: str, hook: Callable[..., Any]) -> None:
    """Calls of the method at `path` go to `hook(original, *args)`."""
    owner, _, method = path.rpartition(".")
    original = pkgutil.resolve_name(path)
    if not inspect.isfunction(original):  # Every class has a `__call__`: that of `type`.
        raise TypeError(f"{path} is no Python function")
    try:
        inspect.signature(hook).bind(original, *inspect.signature(original).parameters)
    except TypeError:
        raise TypeError(f"{path} takes {inspect.signature(original)}") from None

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    def take_back() -> None:
        nonlocal hook
        if pkgutil.resolve_name(path) is wrapper:
            restore.close()
        else:  # Somebody has wrapped it since, and would lose their wrapper.
            hook = _call

    restore = contextlib.ExitStack()
    replace(restore, pkgutil.resolve_name(owner), method, wrapper)
    undo.callback(take_back)


def wrapping(
    name: str, without: str, path: str, hook: Callable[..., Any], relies_on: Sequence[str] = ()
) -> Patch:
    return Patch(name, without, lambda undo: wrap(undo, path, hook), (path, *relies_on))


class Swap:
    """Other values for public attributes of a module, while any thread holds it.

    Unlike a `Patch`, it is cheap enough to hold for each call of a model. A thread may release it
    twice, or after a `hold` that was interrupted.
    """

    def __init__(self, module: ModuleType, values: dict[str, Any]) -> None:
        self._attributes, self._values, self._threads = vars(module), values, set[int]()
        self._replaced, self._is_swapped = self._present(), False

    def _present(self) -> dict[str, Any]:
        return {name: self._attributes[name] for name in self._values}

    def hold(self) -> None:
        with _lock:
            self._threads.add(threading.get_ident())
            if not self._is_swapped:
                if not self._replaced.items() <= self._attributes.items():  # Quicker than a copy.
                    self._replaced = self._present()
                self._is_swapped = True
                self._attributes |= self._values

    def release(self) -> None:
        with _lock:
            self._threads.discard(threading.get_ident())
            if self._is_swapped and not self._threads:
                self._attributes |= self._replaced
                self._is_swapped = False
