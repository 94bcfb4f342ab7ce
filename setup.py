"""Builds the C++ kernels. They are optional: without them fxcast warns and uses plain torch."""

import platform
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

SOURCES = Path("fxcast/kernels/cpu/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
BUILDS = {"portable": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]

OPENMP_PROBE = """
#include <omp.h>
#ifdef __clang__
#error clang's runtime would start a second pool of threads, spinning against torch's
#endif
int threads() { return omp_get_max_threads(); }
"""


class BuildKernels(build_ext):
    def build_extensions(self):
        if self.shares_torch_threads():
            for extension in self.extensions:
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
        super().build_extensions()

    def shares_torch_threads(self):
        """Whether `-fopenmp` links libgomp, which torch has already loaded on Linux."""
        if sys.platform != "linux":
            return False
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.cpp")
            source.write_text(OPENMP_PROBE)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(
                    objects, "probe.so", folder, extra_postargs=["-fopenmp"], target_lang="c++"
                )
            except (CCompilerError, ExecError, PlatformError):
                return False
        return True


setup(
    ext_modules=[
        Extension(
            f"fxcast.kernels.cpu._{name}",
            sources=[(SOURCES / f"{name}.cpp").as_posix()],
            depends=sorted(header.as_posix() for header in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=["-pthread"],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
