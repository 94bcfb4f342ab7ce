"""Let Hugging Face's `Trainer` take `torch_compile_backend="fxcast"`.

`accelerate` checks that name against a fixed enum before torch sees it. This teaches the enum one
more name, without importing `accelerate`, which takes a second.
"""

import contextlib
import sys
from importlib.util import find_spec
from typing import Any

from fxcast.torch_internals import patches

_NAME = "FXCAST"


def _find_member(backends: Any, name: object) -> Any:
    if name != _NAME:
        return None
    member: Any = str.__new__(backends, _NAME)
    member._name_ = member._value_ = _NAME
    return member


def _extend_enum() -> bool:
    """False if `accelerate` has not defined its enums yet."""
    # Python gives a package this attribute once the module has run to its end.
    enums: Any = getattr(sys.modules.get("accelerate.utils"), "dataclasses", None)

    def extend(undo: contextlib.ExitStack) -> None:
        patches.replace(undo, enums.DynamoBackend, "_missing_", classmethod(_find_member))

    if enums is not None:
        without = 'Trainer refuses torch_compile_backend="fxcast"'
        patches.install(patches.Patch("accelerate: know fxcast's name", without, extend))
    return enums is not None


class _ImportWatcher:
    """Finds no module. `accelerate` imports more of itself after the enum, and that is the cue."""

    def find_spec(self, name: str, *args: object) -> None:
        if name.startswith("accelerate.") and _extend_enum():
            # A new list, because the import in progress is going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def install() -> None:
    if not _extend_enum() and ("accelerate" in sys.modules or find_spec("accelerate")):
        sys.meta_path.insert(0, _ImportWatcher())
