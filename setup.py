"""Builds the C++ kernels. They are optional: without them fxcast warns and uses plain torch."""

import platform
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("fxcast/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
BUILDS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512vl", "-mprefer-vector-width=256"]

setup(
    ext_modules=[
        Extension(
            f"fxcast.kernels.cpu._{name}",
            sources=[(SOURCES / f"{name}.cpp").as_posix()],
            depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-pthread"],
            libraries=["dl"],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"build_ext": {"parallel": len(BUILDS)}, "bdist_wheel": {"py_limited_api": "cp310"}},
)
