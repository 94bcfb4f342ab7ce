"""What is kept of an op's result, in place of the result."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcast.analysis.nodes import tensors_in
from fxcast.torch_internals import subclasses

# Masks are -1e9 or less. They would drown the error of the values around them.
_MASK_SIZE = 1e8
# Errors come out within about 5%. A prime, so that one large channel does not fill one bucket.
_BUCKETS = 251


class Statistics(NamedTuple):
    peak: float
    """The largest finite magnitude, masks aside."""
    not_finite: int
    masked: int
    size: int
    norm: float
    sketch: Tensor
    """Sums of the values under fixed random signs. Two sketches lie as far apart as the values."""
    has_nan: bool = False

    def overflowed(self, reference: "Statistics") -> bool:
        return self.not_finite > reference.not_finite + reference.masked

    def error(self, reference: "Statistics") -> float:
        if self.size != reference.size or self.overflowed(reference):
            return math.inf
        return relative(float((self.sketch - reference.sketch).norm()), reference.norm)


def relative(distance: float, norm: float) -> float:
    return distance / norm if norm else math.inf if distance else 0.0


def _real_tensors(value: Any) -> list[Tensor]:
    dense = [
        subclasses.whole(tensor.detach())
        for tensor in tensors_in(value)
        if tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and tensor.numel()
    ]
    real = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in dense]
    return [tensor for tensor in real if tensor.is_floating_point()]


def _largest(tensor: Tensor) -> float:
    """NaN if the tensor holds one."""
    return float(torch.stack(torch.aminmax(tensor)).abs().max())


def has_nan(value: Any) -> bool:
    return any(tensor.isnan().any() for tensor in _real_tensors(value))


def peak(value: Any) -> float:
    peaks = [0.0]
    for tensor in _real_tensors(value):
        if not (largest := _largest(tensor)) < _MASK_SIZE:
            largest = _largest(tensor.where(tensor.isfinite() & (tensor > -_MASK_SIZE), 0))
        peaks.append(largest)
    return max(peaks)


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1
    return signs.to(device, torch.float32)


def summarize(value: Any) -> Statistics | None:
    """None if `value` holds no floating tensor."""
    parts = [tensor.float().flatten() for tensor in _real_tensors(value)]
    if not parts:
        return None
    values = parts[0] if len(parts) == 1 else torch.cat([x.to(parts[0].device) for x in parts])
    largest, not_finite, masked, is_nan = _largest(values), 0, 0, False
    if not largest < _MASK_SIZE:
        largest, finite, is_nan = peak(values), values.isfinite(), has_nan(values)
        not_finite, masked = int((~finite).sum()), int((finite & (values <= -_MASK_SIZE)).sum())
        values = values.where(values.abs() < _MASK_SIZE, 0)
    rows = F.pad(values, (0, -len(values) % _BUCKETS)).view(-1, _BUCKETS)
    sketch = (_signs(len(rows), rows.device) @ rows).cpu()
    return Statistics(
        largest, not_finite, masked, len(values), float(values.norm()), sketch, is_nan
    )
