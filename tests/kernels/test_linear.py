import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.functional import jacobian

from fxcast.formats.panels import Panels
from fxcast.kernels.cpu import direct
from fxcast.ops import library
from fxcast.ops.linear import linear, matmul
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

HALVES = (torch.float16, torch.bfloat16)
# On either side of the vector, tile, panel and block sizes.
ROWS = st.sampled_from((1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 24, 36, 37, 97, 200))
SIZES = st.sampled_from((1, 3, 4, 7, 8, 9, 15, 16, 17, 24, 31, 64, 65, 100, 256, 257, 530))


def check_product(left, right, bias, dtype):
    expected = left.double() @ right.double() + (0 if bias is None else bias.double())
    result = matmul(left, right, bias, dtype)
    assert result.dtype == dtype
    assert_accurate(result, expected)


@settings(max_examples=250)
@given(st.data(), ROWS, SIZES, SIZES, dtypes, st.booleans(), thread_counts)
def test_product_matches_float64(data, rows, depth, columns, dtype, has_bias, threads):
    left = random_tensor(data, (rows, depth))
    right = random_tensor(data, (depth, columns))
    bias = random_tensor(data, (columns,)) if has_bias else None
    with kernel_threads(threads):
        check_product(left, right, bias, dtype)


@pytest.mark.parametrize(
    "shape", [(1100, 20, 300), (203, 300, 40), (3, 70, 4500), (20, 5000, 20), (149, 530, 1450)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_product_larger_than_a_block_matches_float64(shape, transposed):
    rows, depth, columns = shape
    left, right = torch.randn(rows, depth), torch.randn(depth, columns).half()
    if transposed:
        left, right = left.t().contiguous().t(), right.t().contiguous().t()
    check_product(left, right, torch.randn(columns), torch.float32)


@pytest.mark.parametrize("rows", [1, 2, 4, 13])
@pytest.mark.parametrize("columns", [500, 640, 1019])
def test_packed_weight_beyond_the_cache_matches_float64(rows, columns):
    depth = 1_000_000 // columns
    input, weight = torch.randn(rows, depth), torch.randn(columns, depth).half()
    bias, packed = torch.randn(columns), Panels().cut(weight, torch.float16)
    expected = F.linear(input.double(), weight.double(), bias.double())
    assert_accurate(linear(input, weight.float(), bias, packed), expected)


@pytest.mark.parametrize("shape", [(600, 300, 48), (250, 300, 528), (250, 40, 528)])
@pytest.mark.parametrize("threads", [2, 3])
def test_threads_that_share_rows_or_columns_match_float64(shape, threads):
    rows, depth, columns = shape
    left, right = torch.randn(depth, rows).t(), torch.randn(depth, columns).half()
    with kernel_threads(threads):
        check_product(left, right, torch.randn(columns), torch.float32)


@settings(max_examples=80)
@given(st.data(), SIZES, SIZES, dtypes, st.booleans(), thread_counts)
def test_a_product_that_is_deeper_than_wide_matches_float64(
    data, rows, columns, dtype, has_bias, threads
):
    depth = 2 * threads * max(rows, columns, 128) + data.draw(st.integers(0, 40))
    left = laid_out(torch.randn(depth, rows).to(data.draw(dtypes)), "padded").t()
    # Sums of about 1, since a lone result can cancel and then shows nothing of its terms' size.
    right = random_tensor(data, (depth, columns), scale=depth**-0.5)
    bias = random_tensor(data, (columns,)) if has_bias else None
    with kernel_threads(threads):
        check_product(left, right, bias, dtype)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_deep_product_with_a_packed_weight_matches_float64(side, threads):
    input, weight = torch.randn(1601, 250).t(), torch.randn(21, 1601).half()
    expected = F.linear(input.double(), weight.double())
    with kernel_threads(threads):
        result = linear(input, weight.float(), None, Panels(side).cut(weight, torch.float16))
    assert_accurate(result, expected)


def test_a_deep_forward_has_the_same_bits_on_any_number_of_threads():
    input, weight, results = torch.randn(64, 4096), torch.randn(10, 4096).half(), []
    for threads in (1, 3):
        with kernel_threads(threads):
            results.append(linear(input, weight.float(), None, weight))
    assert torch.equal(*results)


@pytest.mark.parametrize("rows", [2, 40])
def test_expanded_operands_are_read_through_their_strides(rows):
    left, right = torch.randn(1, 20).expand(rows, 20), torch.randn(20, 1).half().expand(20, 35)
    check_product(left, right, torch.randn(1).expand(35), torch.float32)
    check_product(torch.randn(()).expand(rows, 20), right[:1].expand(20, 35), None, torch.float32)


@pytest.mark.parametrize("shape", [(0, 5, 3), (4, 0, 3), (40, 0, 3), (4, 5, 0), (0, 0, 0)])
def test_empty_sizes_behave_as_in_torch(shape):
    rows, depth, columns = shape
    left, right, bias = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(columns)
    check_product(left, right.half(), bias, torch.float32)
    check_product(left, right.half(), None, torch.float16)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_widened_exactly(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)[None]
    result = matmul(torch.ones(1, 1), values, None, torch.float32)
    torch.testing.assert_close(result, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALVES)
def test_results_are_rounded_as_torch_rounds_them(dtype):
    # Every tie of either dtype and its two neighbours, from subnormals to overflow and NaN.
    ties = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    values = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)[None]
    result = matmul(torch.ones(1, 1), values, None, dtype)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_reach_only_their_row_and_column(rows, transposed, value):
    left, right = torch.randn(rows, 21), torch.randn(21, 37).half()
    right[15, 35] = right[20, 2] = value
    left[1:2, 14] = value
    right = right.t().contiguous().t() if transposed else right
    expected = (left.double() @ right.double()).float()
    torch.testing.assert_close(matmul(left, right, None, torch.float32), expected, equal_nan=True)


@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(0, 7), max_size=3), SIZES, SIZES, dtypes)
def test_linear_and_its_gradients_match_float64(data, leading, depth, columns, dtype):
    input = random_tensor(data, (*leading, depth)).requires_grad_()
    weight = random_tensor(data, (columns, depth), torch.float32).requires_grad_()
    bias = random_tensor(data, (columns,)).requires_grad_()
    rounded = weight.detach().to(dtype)
    exact = [as_double(tensor) for tensor in (input, rounded, bias)]
    result, expected = linear(input, weight, bias, rounded), F.linear(*exact)
    grad = random_tensor(data, result.shape, input.dtype)
    found = torch.autograd.grad(result, (input, weight, bias), grad)
    wanted = torch.autograd.grad(expected, exact, grad.double())
    for pair in zip((result, *found), (expected, *wanted), strict=True):
        assert_accurate(*pair)


def unrounded(input, weight, bias):
    return linear(input, weight, bias, weight.detach())


def operands(dtype):
    return [torch.randn(shape, dtype=dtype) for shape in ((2, 3, 5), (4, 5), (4,))]


def test_first_and_second_derivatives_are_right():
    inputs = [tensor.requires_grad_() for tensor in operands(torch.float64)]
    assert torch.autograd.gradcheck(unrounded, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(unrounded, inputs)


@pytest.mark.parametrize("leading", [(), (2,), (2, 3)])
def test_vectorized_jacobian_matches_torch(leading):
    input, weight = torch.randn(*leading, 5), torch.randn(4, 5).half().float()
    actual = jacobian(lambda x, w: linear(x, w, None, w.half()), (input, weight), vectorize=True)
    torch.testing.assert_close(actual, jacobian(F.linear, (input, weight)))


def test_function_transforms_match_torch():
    inputs, tangents = tuple(operands(torch.float32)), tuple(operands(torch.float32))

    def transformed(function):
        return (
            torch.func.grad(lambda *args: function(*args).square().sum(), (0, 1, 2))(*inputs),
            torch.func.vmap(function, (0, None, None))(*inputs),
            torch.func.jvp(function, inputs, tangents),
        )

    torch.testing.assert_close(transformed(unrounded), transformed(F.linear))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_ops_pass_opcheck(dtype):
    input, weight, bias = operands(torch.float32)
    torch.library.opcheck(matmul, (input, weight.t().to(dtype), bias, dtype))
    leaves = [tensor.requires_grad_() for tensor in (input.to(dtype), weight, bias)]
    torch.library.opcheck(linear, (*leaves, weight.detach().to(dtype)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(2, 6)}, "cannot be multiplied"),
        ({"input": torch.ones(())}, "cannot be multiplied"),
        ({"bias": torch.ones(5)}, r"bias of shape \[4\]"),
        ({"rounded": torch.ones(5, 4)}, "rounded weight of shape"),
        ({"input": torch.ones(2, 5, dtype=torch.int64)}, "got torch.int64"),
        ({"input": torch.ones(2, 5, dtype=torch.float64)}, "same dtype"),
        ({"bias": torch.ones(4, device="meta")}, "same device"),
    ],
)
def test_bad_operands_are_refused(change, message):
    weight = torch.ones(4, 5)
    good = {"input": torch.ones(2, 5), "weight": weight, "bias": None, "rounded": weight.half()}
    with pytest.raises(RuntimeError, match=message):
        linear(*(good | change).values())


@pytest.mark.parametrize(
    "cut", [np.s_[:], np.s_[:1, 1:], np.s_[:, :1], np.s_[:0], np.s_[..., ::2], np.s_[:, 1:]]
)
def test_a_direct_call_takes_evenly_spaced_rows_of_any_rank(cut):
    left = torch.randn(2, 3, 4, 10)[cut]
    right, out = torch.randn(left.shape[-1], 7).half(), torch.empty(*left.shape[:-1], 7)
    is_served = library.serves(direct.matmul, left, right, None, out)
    assert is_served == (left.shape[:2] != (2, 2) and left.shape[:2] != (2, 1))
    if is_served:
        assert_accurate(out, left.double() @ right.double())
