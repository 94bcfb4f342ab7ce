"""The small C programs that measure the machine."""

import ctypes
import functools
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


@functools.cache
def c_function(file: str, name: str, *parameters: Any) -> Callable[..., float]:
    """One that returns a double, from a source in this folder."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(file), Path(folder, "library.so")
        tuning = ["-march=native"] if platform.machine() == "x86_64" else []
        flags = ["-O3", "-ffp-contract=fast", *tuning, "-pthread", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(str(library))[name]
    function.argtypes, function.restype = parameters, ctypes.c_double
    return function
