"""What this CPU can do, and which build of the C++ library runs on it."""

import functools
import importlib
import os
import platform
from collections.abc import Callable
from types import ModuleType

import torch

from fxcast.errors import unknown, warn
from fxcast.formats import Pairs, Panels
from fxcast.torch_internals import aten

_AVX2 = ("avx2", "fma3", "f16c")
_AVX512 = (*_AVX2, "avx512_f", "avx512_vl", "avx512_bw")
_BUILDS = {
    "avx512_bf16": (*_AVX512, "avx512_bf16"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}
"""The CPU features that each build needs, fastest first."""

_HUGE_PAGE = 2 << 20

_HALF_FEATURES = {
    torch.float16: ("amx_fp16", "avx512_fp16", "fp16_arith"),
    torch.bfloat16: ("amx_bf16", "avx512_bf16", "bf16"),
}


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def _is_amd() -> bool:
    return str(torch.cpu.get_capabilities().get("cpu_name")).startswith("AMD")


@functools.cache
def _forced_build() -> str | None:
    name = os.environ.get("FXCAST_CPU")
    if name and name not in _BUILDS:
        warn(f"{unknown('FXCAST_CPU', name, _BUILDS)} It is ignored.")
    return name if name in _BUILDS else None


@functools.cache
def has_half_arithmetic(dtype: torch.dtype) -> bool:
    """Whether torch's own kernels multiply `dtype` with instructions made for it."""
    return (
        _forced_build() is None
        and any(map(_has, _HALF_FEATURES.get(dtype, ())))
        and aten.onednn_supports(dtype)
    )


def half_speed(dtype: torch.dtype) -> int:
    """2 with matrix units for `dtype`, 1 with vector instructions, and 0 with neither."""
    if not has_half_arithmetic(dtype):
        return 0
    return 1 + any(_has(x) for x in _HALF_FEATURES[dtype] if x.startswith("amx"))


@functools.cache
def _load() -> tuple[ModuleType | None, str]:
    """The fastest build that runs here, and its name; or None, and why there is none."""
    forced = _forced_build()
    problem = f"this CPU cannot run FXCAST_CPU={forced}"
    for name, features in _BUILDS.items():
        # Only AMD's cores are known to multiply pairs of bfloat16 faster than they do float32.
        is_wanted = name == forced if forced else name != "avx512_bf16" or _is_amd()
        if is_wanted and all(map(_has, features)):
            try:
                return importlib.import_module(f"fxcast.kernels.cpu._{name}"), name
            except ImportError as error:
                problem = (
                    f"{error}. Install g++ or clang++ and Python's headers, then reinstall "
                    "fxcast; `pip install -v` shows the compiler's output"
                )
    return None, f"the C++ kernels did not load: {problem}"


def instruction_flags() -> list[str]:
    """With which a compiler uses the instructions of the build in use, and no others."""
    features = [name.replace("_", "").replace("fma3", "fma") for name in _BUILDS[_load()[1]]]
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return ["-march=x86-64"] * is_x86 + [f"-m{feature}" for feature in features]


def multiplies_pairs(dtype: torch.dtype) -> bool:
    """Whether the build in use has an instruction that multiplies two values of `dtype` a lane."""
    return dtype == torch.bfloat16 and _load()[1] == "avx512_bf16"


def outruns_torch(dtype: torch.dtype) -> bool:
    """Whether a product with a matrix in `dtype` is faster on fxcast's kernel than on torch's."""
    return multiplies_pairs(dtype) or not has_half_arithmetic(dtype)


def weight_format(dtype: torch.dtype, side: int = 0, gates: int = 1) -> Panels:
    """The one that the build in use reads fastest."""
    return (Pairs if multiplies_pairs(dtype) else Panels)(side, gates)


def is_avx512() -> bool:
    return _load()[1].startswith("avx512")


@functools.cache
def is_outrun_by_blas() -> bool:
    """Whether torch's float32 BLAS is better tuned for this CPU than the build in use."""
    module, name = _load()
    # That BLAS is Intel's MKL, which the AVX-512 builds beat on AMD's cores.
    is_ahead = _is_amd() and is_avx512()
    is_behind = name == "portable" or (_has("avx512_f") and not is_ahead)
    return module is not None and _forced_build() is None and is_behind


def is_loaded() -> bool:
    return _load()[0] is not None


def library() -> ModuleType:
    module, detail = _load()
    if module is None:
        raise RuntimeError(detail)
    return module


def new_result(like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Memory that torch's ops will fill. Its page faults can take longer than a scan's steps."""
    result = like.new_empty(shape)
    if (
        type(result) is torch.Tensor
        and result.is_cpu
        and result.nbytes > _HUGE_PAGE
        and is_loaded()
    ):
        library().prefer_huge_pages(result.data_ptr(), result.nbytes)
    return result


def quickened(assert_size_stride: Callable[..., object]) -> Callable[..., object]:
    """torch's sets up a stream for its message in every call, which takes a microsecond."""
    if not is_loaded():
        return assert_size_stride
    return functools.partial(library().assert_layout, assert_size_stride)


def describe() -> str:
    module, detail = _load()
    return "reference" if module is None else f"C++ {detail}"


def summary() -> str:
    """The instruction set and the threads in use, or why the library is missing."""
    module, detail = _load()
    if module is None:
        return detail
    threading = "OpenMP" if module.uses_openmp() else "started per call"
    return f"{describe()}, threads: {torch.get_num_threads()} ({threading})"
