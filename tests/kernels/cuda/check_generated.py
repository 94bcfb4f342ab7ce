"""Generated kernels against float64, on a GPU or in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

import fxcast
from benchmarks import loops
from fxcast.errors import FxcastWarning
from fxcast.kernels.cuda import scan, scan_source, scan_tiles
from tests.kernels.scan.accuracy import assert_ops_match_torch
from tests.kernels.scan.bodies import assert_matches_float64, obstacles, random_case, register
from tests.passes.loops import looping, steps
from tests.programs import assert_same_program

pytestmark = pytest.mark.generates

ON_A_GPU = torch.cuda.is_available()


def randn(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def kernels():
    return {row.kernel for row in fxcast.report().rows if row.family == "scan"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24) if ON_A_GPU else (22, 30))
def test_a_random_step_matches_float64(device, seed):
    assert_matches_float64(*random_case(seed, device=device))


@pytest.mark.slow
def test_each_op_has_torchs_accuracy_and_its_nan_and_infinities(device):
    # The sigmoid's exponential is the hardware's, whose error grows with its argument.
    assert_ops_match_torch(device, 40 if ON_A_GPU else 1, rtol=1e-5)


def shuffled(state, x, b):
    """It reads the state in pieces, permuted and merged."""
    mixed = (state + x[..., None] * b[:, None]).tanh()
    turned = mixed.mT + mixed.flatten(1).amax(1)[:, None, None]
    return mixed.roll(1, 2) / 2, turned.contiguous().sum(2), mixed.sum(2)


@pytest.mark.parametrize(("lanes", "width"), [(2048, 4), (4, 5)], ids=["whole", "in blocks"])
def test_a_step_with_no_product_matches_float64(device, monkeypatch, lanes, width):
    monkeypatch.setattr(scan_tiles, "_MOST_LANES", lanes)
    length, batch = (6, 2) if lanes > 4 else (2, 1)
    rows = randn(device, (length, batch, 3), (length, batch, width))
    assert_matches_float64(shuffled, randn(device, (batch, 3, width)), rows, [])


@pytest.mark.parametrize(("size", "parts"), [(500, 2), (257, 1)], ids=["unaligned", "prime"])
def test_a_row_is_cut_into_parts_of_any_size_that_fills_a_warp(device, monkeypatch, size, parts):
    grids, run = set(), scan._Kernel.__call__

    def record(kernel, operands, *rest):
        grids.add(operands[0].shape[1:3])
        run(kernel, operands, *rest)

    monkeypatch.setattr(scan._Kernel, "__call__", record)
    states, rows = randn(device, (2, size)), randn(device, (2, 2, size))
    assert_matches_float64(lambda h, x: ((h + x).tanh(),), states, rows, [])
    assert grids == {(2, parts)}


@pytest.mark.parametrize(
    ("step", "size", "is_fused"),
    [
        (lambda h, x: (h + x,), 100_000, True),
        (lambda h, x: (h + x,), 100_003, False),
        (lambda h, x: (h.roll(1, 1) + x,), 100_000, False),
        (lambda h, x: ((h[:, None] * x[..., None]).amax(2).flip(1),), 300, False),
    ],
    ids=["parts", "prime", "neighbours", "large value"],
)
def test_a_step_that_leaves_a_block_too_much_gets_no_kernel(device, step, size, is_fused):
    h = torch.zeros(2, size, device=device)
    obstacle = "its rows are large, and cannot be cut into parts that are small"
    assert obstacles(register(step, [h], [h[None]], [])) == ([] if is_fused else [obstacle])


def test_a_step_with_products_matches_float64(device):
    def step(h, x, first, second):
        gate = F.layer_norm(h @ first, (10,)).chunk(2, 1)
        h = torch.lerp(h, (gate[0] * x) @ second, gate[1].sigmoid())
        return h, h

    groups = [(2, 5)], [(3, 2, 5)], [(5, 10), (5, 5)]
    assert_matches_float64(step, *(randn(device, *shapes) for shapes in groups))


@pytest.mark.skipif(ON_A_GPU, reason="only the interpreter sees a race")
@pytest.mark.falls_back
def test_the_interpreter_catches_a_missing_barrier(device, monkeypatch):
    monkeypatch.setattr(scan_source._Memory, "_barrier", lambda self: None)
    with pytest.warns(FxcastWarning, match="two accesses race"):
        operands = [torch.randn(2, 5)], [torch.randn(2, 2, 5)], []
        assert_matches_float64(lambda h, x: (h.flip(1) + x,), *operands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype"),
    [(loops.layer_norm_lstm, torch.float16), (loops.selective_scan, torch.bfloat16)],
    ids=["LayerNorm-LSTM", "selective scan"],
)
def test_a_handwritten_loop_trains_in_half(device, make, dtype):
    def compiled(model, args):
        return torch.compile(model, backend="fxcast", options={"compiler": "eager", "dtype": dtype})

    workload = make(*((20, 9, 640) if ON_A_GPU else (5, 2, 32)), device)
    assert_same_program(workload.model, workload.inputs, compiled, 5 * torch.finfo(dtype).eps)
    assert kernels() == {"fxcast scan, generated Triton"}


@pytest.mark.falls_back
@torch.no_grad()
def test_a_failed_build_leaves_the_step_to_the_next_route(device, monkeypatch):
    monkeypatch.setattr(scan_source.Source, "__str__", lambda self: "not Python")
    model, input = looping(lambda self, h, x: ((h + x).tanh(), h)).to(device), steps(device=device)
    compiled = torch.compile(model, backend="fxcast", options={"compiler": "eager"})
    with pytest.warns(FxcastWarning, match="slower op by op route"):
        torch.testing.assert_close(compiled(input), model(input))
