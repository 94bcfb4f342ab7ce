"""A scan as one C++ call: the generated step, run by the library that has the stock layers."""

import ctypes
import functools
import hashlib
import logging
from pathlib import Path

from fxcast.kernels.cpu import native, scan_source
from fxcast.kernels.scan.cuts import Grain
from fxcast.kernels.scan.program import Kernel, Program, Unsupported
from fxcast.torch_internals import inductor

_log = logging.getLogger(__name__)

GRAIN = Grain(part_size=1024)
"""A few values of this many elements stay in L1."""

_HEADERS = Path(__file__).with_name("csrc")

describe = native.describe


def check() -> None:
    if not native.is_loaded():
        raise Unsupported(native.summary())
    if not inductor.has_cpp_compiler():
        raise Unsupported("there is no C++ compiler. Install g++ or clang++")


@functools.cache
def _headers_digest() -> str:
    texts = (header.read_bytes() for header in sorted(_HEADERS.glob("*.h")))
    return hashlib.sha256(b"".join(texts)).hexdigest()


def _flags() -> list[str]:
    """They follow Inductor's own, which the user may have set to reorder arithmetic."""
    return [
        *native.instruction_flags(),
        "-fno-unsafe-math-optimizations",
        "-ffp-contract=fast",
        "-fno-math-errno",
    ]


def build(program: Program) -> Kernel:
    scan = native.library().scan
    # The cache knows a build by its source, and does not look into what that includes.
    source = f"// fxcast's headers: {_headers_digest()}\n{scan_source.source(program)}"
    library, path = inductor.load_cpp(source, _flags(), _HEADERS)
    _log.info("The source of a scan's kernel is in %s", path)
    return functools.partial(
        scan, ctypes.addressof(ctypes.c_char.in_dll(library, "fxcast_program"))
    )
