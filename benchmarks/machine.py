"""What the machine is, and its roofline: the best arithmetic rate and bandwidth seen on it."""

import ctypes
import functools
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.native import c_function
from benchmarks.timing import Effort, Step, seconds
from fxcast.kernels.cpu import has_half_arithmetic

_BFLOAT16_FEATURES = ("amx_bf16", "avx512_bf16", "bf16")
# Long enough for the system to move new threads to cores of their own.
_FMA_REPEATS = 100_000_000
_BYTES_BEYOND_CACHES = 2**29


class Unsupported(Exception):
    """The hardware lacks what a row or a peer is about."""


def require_bfloat16() -> None:
    features = torch.cpu.get_capabilities()
    if not any(features.get(name) for name in _BFLOAT16_FEATURES):
        raise Unsupported("this CPU has no bfloat16 instructions")


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor(self, flops: int, traffic: int) -> float:
        return max(flops / self.flops_per_second, traffic / self.bytes_per_second)


def describe(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{model[1] if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )


def _rate(work: float, step: Step, device: str, effort: Effort) -> float:
    return work / min(seconds(step, device) for _ in range(effort.rounds))


@functools.cache
def _fma_rate(effort: Effort) -> float:
    """BLAS stays well short of the peak on some CPUs, so this times a bare loop."""
    loop = c_function("fma.c", "multiply_add", ctypes.c_long, ctypes.c_float)
    threads = torch.get_num_threads()
    repeats, factors = [_FMA_REPEATS] * threads, [0.5] * threads
    with ThreadPoolExecutor(threads) as pool:

        def run() -> float:
            return sum(pool.map(loop, repeats, factors))

        return _rate(run(), run, "cpu", effort)


def _product_rate(size: int, dtype: torch.dtype, device: str, effort: Effort) -> float:
    matrix = torch.randn(size, size, device=device).to(dtype)
    return _rate(2 * size**3, lambda: matrix @ matrix, device, effort)


@functools.cache
def _arithmetic_rate(device: str, dtype: torch.dtype, effort: Effort) -> float:
    if device == "cuda":
        return _product_rate(8192, dtype, device, effort)
    is_native = has_half_arithmetic(dtype)
    return max(_fma_rate(effort), _product_rate(2048, dtype, device, effort) if is_native else 0)


@functools.cache
def _bandwidth(device: str, effort: Effort) -> float:
    buffer = torch.ones(_BYTES_BEYOND_CACHES // 4, device=device)
    first, second = buffer.chunk(2)
    sweeps: list[Step] = [buffer.sum, lambda: first @ second, lambda: first.copy_(second)]
    return max(_rate(buffer.nbytes, sweep, device, effort) for sweep in sweeps)


def roofline(device: str, dtype: torch.dtype, effort: Effort) -> Roofline:
    """Instructions for one half dtype are of no use to a row in the other."""
    return Roofline(_arithmetic_rate(device, dtype, effort), _bandwidth(device, effort))
