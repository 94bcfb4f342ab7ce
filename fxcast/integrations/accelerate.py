"""Let Hugging Face's `Trainer` take `torch_compile_backend="fxcast"`.

`accelerate` checks that name against a fixed enum before torch sees it. This teaches the enum one
more name, without importing `accelerate`, which takes a second.
"""

import sys
from importlib.util import find_spec
from typing import Any

_NAME = "FXCAST"


def _find_member(backends: Any, name: object) -> Any:
    if name != _NAME:
        return None
    member: Any = str.__new__(backends, _NAME)
    member._name_ = member._value_ = _NAME
    return member


def _extend_enum() -> bool:
    backends = getattr(sys.modules.get("accelerate.utils.dataclasses"), "DynamoBackend", None)
    if backends is not None:
        backends._missing_ = classmethod(_find_member)
    return backends is not None


class _ImportWatcher:
    """Finds no module. `accelerate` imports more of itself after the enum, and that is the cue."""

    def find_spec(self, name: str, *args: object) -> None:
        if name.startswith("accelerate."):
            _extend_enum()


def install() -> None:
    if not _extend_enum() and ("accelerate" in sys.modules or find_spec("accelerate")):
        sys.meta_path.insert(0, _ImportWatcher())
