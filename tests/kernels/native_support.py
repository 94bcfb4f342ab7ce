"""What the tests of the CPU kernels share."""

import contextlib
from unittest import mock

import torch
from hypothesis import strategies as st

from fxcast.kernels.cpu import native

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("contiguous", "transposed", "padded", "strided")

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(LAYOUTS)
thread_counts = st.sampled_from((1, 2, 3, 4, 7))


@contextlib.contextmanager
def kernel_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def laid_out(tensor, layout):
    """The same values with other strides. Any gaps hold NaN, which a stray read would spread."""
    if layout == "contiguous":
        return tensor.contiguous()
    if layout == "transposed":
        order = list(reversed(range(tensor.dim())))
        return tensor.permute(order).contiguous().permute(order)
    *leading, size = tensor.shape
    part = slice(1, 1 + size) if layout == "padded" else slice(1, 1 + 2 * size, 2)
    return tensor.new_full((*leading, part.stop + 2), torch.nan)[..., part].copy_(tensor)


def random_tensor(data, shape, dtype=None, scale=1.0):
    tensor = (torch.randn(shape) * scale).to(dtype or data.draw(dtypes))
    return laid_out(tensor, data.draw(layouts))


def as_double(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


def assert_accurate(actual, expected):
    """`actual` is float64's `expected` but for float32 arithmetic and one rounding to its dtype."""
    assert actual.shape == expected.shape
    if not expected.numel():
        return
    info, expected = torch.finfo(actual.dtype), expected.detach()
    error = (actual.detach().double() - expected).abs()
    beyond_rounding = (error - info.eps / 2 * expected.abs().clamp(min=info.tiny)).clamp(min=0)
    scale = max(expected.square().mean().sqrt().item(), 1.0)
    assert beyond_rounding.max() <= 2e-5 * scale
    assert beyond_rounding.square().mean().sqrt() <= 2e-6 * scale


@contextlib.contextmanager
def half_arithmetic(present):
    with (
        mock.patch.object(native, "_HALF_FEATURES", {torch.float16: ("half",)}),
        mock.patch.object(
            native, "_has", lambda x, has=native._has: present if x == "half" else has(x)
        ),
        mock.patch.object(native.aten, "onednn_supports", lambda dtype: True),
    ):
        native.has_half_arithmetic.cache_clear()
        try:
            yield
        finally:
            native.has_half_arithmetic.cache_clear()
