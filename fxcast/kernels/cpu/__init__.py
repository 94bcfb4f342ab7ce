"""C++ kernels that read half weights and compute in float32."""

from fxcast.kernels.cpu.native import has_half_arithmetic, summary

__all__ = ["has_half_arithmetic", "summary"]
