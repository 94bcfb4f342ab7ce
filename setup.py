"""Builds the C++ kernels. They are optional: without them fxcast warns and uses plain torch."""

import platform
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("fxcast/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
# Or an edit elsewhere moves the inner loops, and their speed by a few percent.
FLAGS += ["-falign-functions=64"]
BUILDS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    # Here it only serves CPUs without AVX2, and this takes a third off the time to compile it.
    BUILDS["portable"] = ["-O2"]
    # Haswell, the one CPU with AVX2 that cannot prefetch for a write, ignores that instruction.
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512vl", "-mavx512bw"]
    BUILDS["avx512_bf16"] = [*BUILDS["avx512"], "-mavx512bf16"]
# Free-threaded Python has no stable ABI, so there the kernels are built for that one version.
IS_STABLE = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            f"fxcast.kernels.cpu._{name}",
            sources=[(SOURCES / f"{name}.cpp").as_posix()],
            depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")] if IS_STABLE else [],
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-pthread"],
            libraries=["dl"],
            py_limited_api=IS_STABLE,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={
        "build_ext": {"parallel": len(BUILDS)},
        "bdist_wheel": {"py_limited_api": "cp310" if IS_STABLE else False},
    },
)
