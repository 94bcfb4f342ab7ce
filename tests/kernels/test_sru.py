import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcast.kernels.reference.sru import DIFFERENTIABLE, Scan, run_scan
from fxcast.ops.sru_scan import plain_recurrence, sru, sru_scan, sru_scan_backward
from tests.kernels.native_support import (
    as_double,
    assert_accurate,
    kernel_threads,
    random_tensor,
    thread_counts,
)


@st.composite
def scans(draw):
    data = draw(st.data())
    steps, batch = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    units = (draw(st.integers(1, 2)), draw(st.sampled_from((1, 3, 8, 13, 32, 70, 256, 300))))
    shape = (steps, batch, *units)

    def maybe(shape):
        return random_tensor(data, shape) if draw(st.booleans()) else None

    gates, skip = random_tensor(data, (*shape, draw(st.integers(3, 4)))), None
    if gates.shape[4] == 3:
        skip = maybe(shape)
    elif draw(st.booleans()):
        gates = gates[..., :3]
    return Scan(
        gates,
        skip,
        random_tensor(data, (*shape, 2) if draw(st.booleans()) else (2, *units), scale=0.5),
        random_tensor(data, (2, *units)),
        random_tensor(data, shape[1:]),
        maybe((1,)),
        maybe(shape[1:]),
        (torch.rand(batch, steps) < 0.3).t() if draw(st.booleans()) else None,
        draw(st.booleans()),
    )


def leaves_of(scan):
    return [tensor.requires_grad_() for tensor in scan[:DIFFERENTIABLE] if tensor is not None]


def in_float64(scan):
    constants = [None if x is None else x.double() for x in (scan.scale, scan.dropout_mask)]
    return Scan(*map(as_double, scan[:DIFFERENTIABLE]), *constants, scan.pad_mask, scan.tanh)


def check_against_float64(scan, half_output=False):
    exact, leaves = in_float64(scan), leaves_of(scan)
    results, expected = sru_scan(*scan, half_output, False)[:2], run_scan(exact)
    assert results[0].dtype == (scan.gates if half_output else scan.cell).dtype
    with torch.no_grad():
        inferred = sru_scan(*scan, half_output, False)[:2]
    torch.testing.assert_close(inferred, results, rtol=0, atol=0)
    grads = [torch.randn_like(result) for result in results]
    found = torch.autograd.grad(results, leaves, grads)
    wanted = torch.autograd.grad(expected, leaves_of(exact), grads, materialize_grads=True)
    for pair in zip((*results, *found), (*expected, *wanted), strict=True):
        assert_accurate(*pair)


@settings(max_examples=120)
@given(scans(), st.booleans(), thread_counts)
def test_scan_matches_float64(scan, half_output, threads):
    with kernel_threads(threads):
        check_against_float64(scan, half_output)


def plain_scan(steps=4, batch=2, hidden_size=3, tanh=True):
    shape = (steps, batch, 2, hidden_size)
    shapes = ((*shape, 3), shape, (2, *shape[2:]), (2, *shape[2:]), shape[1:])
    return Scan(*map(torch.randn, shapes), torch.tensor([1.5]), None, None, tanh)


@pytest.mark.parametrize("sizes", [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_sizes_match_the_reference(sizes):
    check_against_float64(plain_scan(*sizes))


@pytest.mark.parametrize("tanh", [False, True])
@pytest.mark.parametrize("gate", range(3))
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_behave_as_in_torch(tanh, gate, value):
    scan = plain_scan(hidden_size=11, tanh=tanh)
    scan.gates[1, 0, :, 9, gate] = value
    torch.testing.assert_close(sru_scan(*scan, False, False)[:2], run_scan(scan), equal_nan=True)


def test_padded_steps_ignore_their_gates():
    scan = plain_scan()._replace(pad_mask=torch.ones(4, 2, dtype=torch.bool))
    scan.gates.fill_(torch.nan)
    hidden, cell, _ = sru_scan(*scan, False, False)
    assert not hidden.any() and torch.equal(cell, scan.cell)


def test_gradients_are_the_same_for_any_number_of_threads():
    scan = plain_scan(20, 5, 100)

    def gradients(threads):
        with kernel_threads(threads):
            leaves = leaves_of(scan)
            return torch.autograd.grad(sru_scan(*scan, False, False)[0].sum(), leaves)

    torch.testing.assert_close(gradients(1), gradients(3), rtol=0, atol=0)


def package_operands(dtype=torch.float32):
    """As the sru package lays them out, for both directions of three units."""
    return [torch.randn(shape, dtype=dtype) for shape in ((8, 18), (4, 2, 6), 12, 12, (2, 6))]


OPTIONS = (None, None, torch.eye(4, 2), 3, True, True, True, False)


def test_first_and_second_derivatives_are_right():
    leaves = [tensor.requires_grad_() for tensor in package_operands(torch.float64)]
    assert torch.autograd.gradcheck(lambda *args: sru(*args, *OPTIONS), leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *args: sru(*args, *OPTIONS), leaves, fast_mode=True)


def test_function_transforms_match_plain_torch():
    (gates, *rest), tangent = package_operands(), torch.randn(8, 18)

    def transformed(recurrence):
        def run(gates):
            return recurrence(gates, *rest, *OPTIONS)[0]

        return (
            torch.func.grad(lambda gates: run(gates).square().sum())(gates),
            torch.func.vmap(run)(torch.stack([gates, tangent])),
            torch.func.jvp(run, (gates,), (tangent,)),
        )

    torch.testing.assert_close(transformed(sru), transformed(plain_recurrence))


def test_ops_pass_opcheck():
    scan = plain_scan()
    torch.library.opcheck(sru_scan, (*scan, False, True))
    hidden, cell, saved = sru_scan(*scan, False, True)
    torch.library.opcheck(sru_scan_backward, (*scan, saved, hidden, cell))
    leaves = [tensor.requires_grad_() for tensor in package_operands()]
    torch.library.opcheck(sru, (*leaves, *OPTIONS))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gates": torch.ones(4, 2, 2, 3, 5)}, "expected gates of shape"),
        ({"gates": torch.ones(4, 2, 2, 3, 4)}, "`skip` must be None"),
        ({"skip": torch.ones(4, 2, 2, 4)}, "skip term of shape"),
        ({"weight_c": torch.ones(2, 2, 4)}, "weight_c of shape"),
        ({"cell": torch.ones(3, 2, 3)}, "c0 of shape"),
        ({"scale": torch.ones(2)}, "scale_x of shape"),
        ({"dropout_mask": torch.ones(2, 3)}, "dropout mask of shape"),
        ({"pad_mask": torch.ones(2, 4, dtype=torch.bool)}, "mask_pad of shape"),
        ({"pad_mask": torch.ones(4, 2)}, "bool mask_pad"),
        ({"cell": torch.ones(2, 2, 3, dtype=torch.float64)}, "same dtype"),
        ({"cell": torch.ones(2, 2, 3, device="meta")}, "same device"),
    ],
)
def test_bad_operands_are_refused(change, message):
    with pytest.raises(RuntimeError, match=message):
        sru_scan(*plain_scan()._replace(**change), False, False)
