"""C++ kernels that read half weights and sum in float32."""

from fxcast.kernels.cpu.native import half_speed, has_half_arithmetic, summary

__all__ = ["half_speed", "has_half_arithmetic", "summary"]
