"""What is decided for a node, once. The passes carry it out, and the report prints it."""

import enum
from typing import NamedTuple

from fxcast.formats import Flat, WeightFormat

NOT_FLOAT32 = "not float32"
"""The reason of an op that keeps a dtype which the program gave it."""
LEFT_TO_AUTOCAST = "left to autocast"
ROUNDED = "torch float32, rounded"
"""The kernel that widens rounded operands, as fxcast's own ops do under `torch.func`."""


class Rewrite(enum.Enum):
    """What a node must become for its kernel to run it."""

    NONE = enum.auto()
    MATRIX_PRODUCT = enum.auto()
    EMULATED = enum.auto()
    """The float32 op, on rounded operands."""
    OPENED_STEP = enum.auto()


class Kernel(NamedTuple):
    name: str = "torch"
    calls: tuple[str, str, str] = ("", "", "")
    """Of an fxcast kernel: the op, device and layer under which a change of route is noted."""
    rewrite: Rewrite = Rewrite.NONE
    formats: tuple[WeightFormat | None, ...] = ()
    """For each rounded weight, the format in which a CPU reads it fastest."""
    buffer: Flat | None = None
    """The format of the weights that one cuDNN call reads."""

    @property
    def is_ours(self) -> bool:
        return any(self.calls)


class Decision(NamedTuple):
    half: bool
    reason: str
    held: bool = False
    """The result is widened at once, and every consumer starts from that one float32 value."""
    planned_half: bool = False
    """Half on a device that has a kernel for it, though not on this one."""
    kernel: Kernel = Kernel()
