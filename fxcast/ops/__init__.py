"""The `torch.ops.fxcast` operators. Nothing here knows of graphs or policies.

An op that multiplies by a weight takes it twice: `rounded` is the value that it reads, and
`weight` is where the gradient goes. So one half copy can serve many calls while its gradients
are computed and summed in float32. `rounded` has the shape of `weight`, or another `WeightFormat`.
"""

from fxcast.ops import linear, pack_weight, packed_sequence, recurrent, scan, sru_scan

__all__ = ["linear", "pack_weight", "packed_sequence", "recurrent", "scan", "sru_scan"]


def register_flop_counts() -> None:
    """Not at import time, because torch's FLOP counter imports Triton."""
    from fxcast.ops import flop_counts  # noqa: F401
