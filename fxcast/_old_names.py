"""The paths and signatures by which stored modules and released programs call moved code.

Unpickling a transformed module imports its functions by path and traces its calls again, so the
loaded graph calls what these forward to.
"""

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from fxcast.formats import Flat, Panels
from fxcast.ops import packed_sequence
from fxcast.ops.routes import cuda
from fxcast.runtime import cache, casts, copies


def half_copies(
    weights: Any, dtype: Any, mode: str, packings: Sequence[Any] = (), layers: Sequence[Any] = ()
) -> Any:
    layouts = [(Panels(*x).key, (index,)) for index, x in enumerate(packings) if x]
    layouts += [(Flat(*fields).key, indices) for *fields, indices in layers]
    return cache.half_copies(weights, dtype, mode, layouts)


def pack_weight(weight: Any, dtype: Any, packing: tuple[int, int]) -> Any:
    return copies.pack_weight(weight, dtype, Panels(*packing).key)


def window(copy: Any, weight: Any, view: Any, shape: Any, side: int, *block: Any) -> Any:
    return copies.window(copy, weight, view, shape, Panels(side).key, *block)


@casts.traceable
def narrow(value: Any, dtype: Any) -> Any:
    """These graphs do not check their operands, so a sparse one must be half beside a dense one."""
    is_sparse = isinstance(value, torch.Tensor) and value.layout != torch.strided
    if is_sparse and value.dtype == torch.float32 and not casts.in_autocast(value):
        return value.to(dtype)
    return casts.narrow(value, dtype)


_MODULES: dict[str, dict[str, Any]] = {
    "fxcast.cache": vars(cache) | {"half_copies": half_copies},
    "fxcast.casts": vars(casts) | {"narrow": narrow},
    "fxcast.kernels.cuda.rnn": {"force_route": cuda.force_route},
    "fxcast.kernels.packing": vars(packed_sequence),
    "fxcast.runtime.panels": {"pack_weight": pack_weight, "window": window},
}


def install() -> None:
    for path, members in _MODULES.items():
        module = sys.modules[path] = types.ModuleType(path)
        vars(module).update({name: x for name, x in members.items() if not name.startswith("__")})
        parent, _, name = path.rpartition(".")
        setattr(sys.modules[parent], name, module)
