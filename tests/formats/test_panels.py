"""Packed weights in the ops. passes/test_choose_formats.py has which weights get packed."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fxcast.formats import Panels, unpack
from fxcast.kernels.cpu import native
from fxcast.kernels.reference import linear as reference
from fxcast.ops import dispatch, register_flop_counts
from fxcast.ops.linear import linear
from tests.kernels.native_support import (
    DTYPES,
    as_double,
    assert_accurate,
    dtypes,
    kernel_threads,
    laid_out,
    random_tensor,
    thread_counts,
)
from tests.kernels.test_rnn import MODULES, check_against_float64, kinds, random_state, run_fxcast

# On either side of the vector, panel and block sizes, and of the limits for reading in place.
SIZES = st.sampled_from((1, 3, 7, 8, 15, 16, 17, 24, 33, 100, 256, 257, 530))
ROWS = st.sampled_from((1, 2, 3, 4, 6, 7, 16, 17, 121, 240, 241))
sides = st.sampled_from((0, 1))
layouts = st.sampled_from((None, None, None, "contiguous", "transposed", "strided"))
each_side = pytest.mark.parametrize("side", [0, 1])


def pack(matrix, dtype, side, gates=1):
    return Panels(side, gates).cut(matrix, dtype)


def hostile_panels(matrix, dtype, side, layout=None):
    """A window on a larger weight whose other values are NaN, perhaps with other strides."""
    packed = pack(F.pad(matrix.detach(), (16, 16, 16, 16), value=torch.nan), dtype, side)
    packed = packed[1:-1, :, :, 16:-16] if side == 0 else packed[:, 16:-16, 1:-1]
    return laid_out(packed, layout) if layout else packed


def packer(module, layout=None, side=0):
    """Packs each weight of a recurrent module. Only one with a single gate may take either side."""

    def arrange(weight):
        gates = max(1, weight.shape[0] // module.hidden_size)
        if gates == 1:
            return hostile_panels(weight, weight.dtype, side, layout)
        packed = pack(weight, weight.dtype, 0, gates)
        return laid_out(packed, layout) if layout else packed

    return arrange


@settings(max_examples=60)
@given(st.data(), SIZES, SIZES, dtypes, sides, thread_counts)
def test_panels_hold_exactly_the_rounded_values(data, rows, columns, dtype, side, threads):
    matrix = random_tensor(data, (rows, columns), scale=data.draw(st.sampled_from((1e-6, 1, 1e4))))
    with kernel_threads(threads):
        packed = pack(matrix, dtype, side)
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    index = (row // 16, row % 16, 0, column) if side == 0 else (0, row, column // 16, column % 16)
    assert torch.equal(packed[index], matrix.to(dtype))
    assert packed.count_nonzero() == matrix.to(dtype).count_nonzero()
    assert torch.equal(unpack(packed, matrix.shape), matrix.to(dtype))


def check_linear(input, weight, rounded):
    bias = torch.randn(weight.shape[0])
    leaves = [tensor.requires_grad_() for tensor in (input, weight, bias)]
    exact = [as_double(tensor) for tensor in leaves]
    result, expected = linear(*leaves, rounded), F.linear(*exact)
    # With noise alone, a gradient of one element can cancel to less than float32's error in it.
    grad = torch.randn_like(result) + result.detach()
    found = torch.autograd.grad(result, leaves, grad)
    wanted = torch.autograd.grad(expected, exact, grad.double())
    for pair in zip((result, *found), (expected, *wanted), strict=True):
        assert_accurate(*pair)


@settings(max_examples=150)
@given(st.data(), ROWS, SIZES, SIZES, dtypes, sides, thread_counts)
def test_linear_matches_float64(data, rows, depth, columns, dtype, side, threads):
    weight = torch.randn(columns, depth).to(dtype).float()
    layout = data.draw(layouts)
    with kernel_threads(threads):
        input = random_tensor(data, (rows, depth))
        check_linear(input, weight, hostile_panels(weight, dtype, side, layout))


@each_side
@pytest.mark.parametrize("shape", [(0, 20, 20), (3, 0, 20), (3, 20, 0)])
def test_empty_sizes_behave_as_in_torch(shape, side):
    weight = torch.randn(shape[2], shape[1]).half().float()
    check_linear(torch.randn(shape[:2]), weight, pack(weight, torch.float16, side))


@settings(max_examples=80)
@given(st.data(), kinds, st.sampled_from((3, 16, 17, 50, 130)), dtypes, sides, thread_counts)
def test_layer_matches_float64(data, kind, size, dtype, side, threads):
    options = {name: data.draw(st.booleans()) for name in ("bias", "bidirectional")}
    if kind == "lstm":
        options["proj_size"] = data.draw(st.sampled_from((0, size // 2)))
    module = MODULES[kind](data.draw(st.sampled_from((5, 16, 41))), size, **options)
    steps, batch = data.draw(st.sampled_from(((1, 1), (1, 4), (3, 2), (40, 1), (5, 26))))
    input, state = torch.randn(steps, batch, module.input_size), random_state(module, batch)
    with kernel_threads(threads):
        check_against_float64(
            module, input, None, state, dtype, arrange=packer(module, data.draw(layouts), side)
        )


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("size", range(17, 32))
def test_gates_that_end_anywhere_in_a_panel_match_float64(kind, size):
    module, batch_sizes = MODULES[kind](33, size), torch.tensor([14, 13, 8, 3, 2, 1])
    input, state = torch.randn(int(batch_sizes.sum()), 33), random_state(module, 14)
    with kernel_threads(1):
        check_against_float64(module, input, batch_sizes, state, torch.half, arrange=packer(module))


@each_side
@pytest.mark.parametrize("layout", [None, "contiguous"])
def test_a_faster_blas_matches_float64(monkeypatch, side, layout):
    monkeypatch.setattr(native, "is_outrun_by_blas", lambda: True)
    monkeypatch.setattr(native, "is_avx512", lambda: False)
    weight = torch.randn(260, 275).half().float()
    with mock.patch.object(reference, "matmul", wraps=reference.matmul) as blas:
        check_linear(
            torch.randn(256, 275), weight, hostile_panels(weight, torch.half, side, layout)
        )
    assert blas.call_count == 3


@each_side
def test_the_reference_packs_and_reads_panels_too(side):
    weight, module = torch.randn(37, 21).half().float(), nn.LSTM(5, 18, proj_size=7)
    packed = pack(weight, torch.float16, side)
    with mock.patch.dict(dispatch.DEVICES, dict.fromkeys(dispatch.DEVICES, ())):
        assert torch.equal(pack(weight, torch.float16, side), packed)
        check_linear(torch.randn(4, 21), weight, packed)
        check_against_float64(
            module,
            torch.randn(3, 2, 5),
            None,
            [],
            torch.half,
            arrange=packer(module, side=side),
        )


@each_side
def test_second_derivatives_and_function_transforms_read_panels(side):
    input, weight = (torch.randn(shape, dtype=torch.float64) for shape in ((2, 3), (18, 3)))

    def packed_linear(input, weight):
        return linear(input, weight, None, pack(weight, weight.dtype, side))

    assert torch.autograd.gradgradcheck(packed_linear, (as_double(input), as_double(weight)))
    packed = pack(weight, weight.dtype, side)
    mapped = torch.func.vmap(lambda row: linear(row, weight, None, packed))(input)
    torch.testing.assert_close(mapped, F.linear(input, weight))


def test_padding_adds_no_flops():
    register_flop_counts()
    module, input = nn.LSTM(5, 9, proj_size=3, bidirectional=True), torch.randn(4, 2, 5)
    with FlopCounterMode(display=False) as counter:
        output = run_fxcast(module, input, None, [], round=packer(module))[0]
        output.sum().backward()
    weights = sum(x.numel() for x in module.parameters() if x.dim() == 2)
    assert counter.get_total_flops() == 3 * 2 * 4 * 2 * weights


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_ops_pass_opcheck(dtype):
    input, weight = torch.randn(2, 5, requires_grad=True), torch.randn(20, 5, requires_grad=True)
    torch.library.opcheck(torch.ops.fxcast.pack_weight.default, (weight.detach().t(), dtype, 4))
    torch.library.opcheck(linear, (input, weight, None, pack(weight, dtype, 0)))


@each_side
@pytest.mark.parametrize("shape", [(16, 40), (33, 40), (20, 20)])
def test_panels_of_another_shape_are_refused(shape, side):
    rounded = pack(torch.ones(shape), torch.float16, side)
    with pytest.raises(RuntimeError, match=r"rounded weight of shape \[20, 40\]"):
        linear(torch.ones(2, 40), torch.ones(20, 40), None, rounded)
    with pytest.raises(RuntimeError, match="rounded weight of shape"):
        run_fxcast(nn.RNN(40, 20), torch.ones(3, 2, 40), None, [], round=lambda _: rounded)


def test_gates_that_do_not_start_panels_are_refused():
    module = nn.GRU(20, 20)
    with pytest.raises(RuntimeError, match="rounded weight of shape"):
        run_fxcast(module, torch.ones(3, 2, 20), None, [], round=lambda x: pack(x, torch.half, 0))
    with pytest.raises(RuntimeError, match="not a matrix of 7 gates"):
        pack(module.weight_hh_l0, torch.half, 0, 7)


def test_a_layer_reads_panels_for_second_derivatives():
    module, input = nn.GRU(3, 5).double(), as_double(torch.randn(2, 2, 3))
    assert torch.autograd.gradgradcheck(
        lambda x: run_fxcast(module, x, None, [], round=packer(module)), (input,)
    )
