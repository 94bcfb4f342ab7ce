"""The paths by which stored modules and released programs name code that has moved.

Unpickling a transformed module imports its functions by path, and traces their calls again.
"""

import sys

from fxcast.ops import packed_sequence
from fxcast.ops.routes import cuda
from fxcast.runtime import cache, casts, copies

_MODULES = {
    "fxcast.cache": cache,
    "fxcast.casts": casts,
    "fxcast.kernels.cuda.rnn": cuda,
    "fxcast.kernels.packing": packed_sequence,
    "fxcast.runtime.panels": copies,
}


def install() -> None:
    for path, module in _MODULES.items():
        parent, _, name = path.rpartition(".")
        sys.modules[path] = module
        setattr(sys.modules[parent], name, module)
