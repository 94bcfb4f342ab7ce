"""The kernels against float64. Both the interpreter and a GPU run these, giving `device`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxcast.cells import CELLS
from fxcast.kernels.reference.rnn import run_layer
from fxcast.kernels.reference.sru import run_scan
from fxcast.ops.routes import cuda
from fxcast.ops.sru_scan import sru_scan
from tests.kernels.cuda.cases import (
    DTYPES,
    HALVES,
    assert_close,
    compare_after_reuse,
    compare_layer,
    compare_scan,
    make_layer,
    make_scan,
    run_op,
    takes,
    trainable,
)

TRITON_ROUTES = ["on_chip", "per_step"]


def compare_on_route(route, layer, **options):
    with cuda.force_route(route):
        if not takes(route, layer) and layer.input.is_cuda:
            pytest.skip(f"this GPU cannot take the {route} route")
        assert takes(route, layer)
        compare_layer(layer, **options)


@st.composite
def layer_options(draw, route):
    kind = draw(st.sampled_from(list(CELLS)))
    dtype = draw(st.sampled_from(HALVES if route == "on_chip" else DTYPES))
    lengths = st.lists(st.integers(1, 5), min_size=1 if route == "per_step" else 2, max_size=4)
    options = st.fixed_dictionaries(
        {
            "steps": st.integers(2, 4),
            "batch": st.integers(1, 3),
            "size": st.sampled_from([3, 4, 16, 19]),
            "directions": st.integers(1, 2),
            "batch_sizes": st.none() | lengths.map(lambda sizes: sorted(sizes, reverse=True)),
            "projection": st.integers(0, 2 if kind == "lstm" and route != "on_chip" else 0),
            "bias": st.booleans(),
            "strided": st.booleans(),
            "input_dtype": st.sampled_from([torch.float32, dtype]),
            "state_dtype": st.sampled_from([torch.float32, dtype]),
        }
    )
    return {"kind": kind, "dtype": dtype, **draw(options)}


class TestLayer:
    @pytest.mark.parametrize("route", cuda.ROUTES)
    @settings(max_examples=10)
    @given(data=st.data())
    def test_any_layer_matches_float64(self, device, route, data):
        torch.manual_seed(0)
        compare_on_route(route, make_layer(device=device, **data.draw(layer_options(route))))

    @pytest.mark.parametrize("route", cuda.ROUTES)
    @pytest.mark.parametrize("kind", CELLS)
    def test_packed_bidirectional_layer_matches_float64(self, device, route, kind):
        layer = make_layer(kind, device=device, directions=2, batch_sizes=[18, 17, 2], strided=True)
        compare_on_route(route, layer)

    @pytest.mark.parametrize("route", cuda.ROUTES)
    @pytest.mark.parametrize(
        ("kind", "options"),
        [
            ("lstm", {"layers": 3, "state_dtype": torch.float16}),
            ("gru", {"layers": 2, "directions": 2, "batch_sizes": [3, 2]}),
        ],
        ids=str,
    )
    def test_stack_matches_float64(self, device, route, kind, options):
        compare_on_route(route, make_layer(kind, device=device, **options))

    @pytest.mark.parametrize("route", cuda.ROUTES)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    @pytest.mark.parametrize("options", [{"steps": 2}, {"batch_sizes": [3, 2]}], ids=str)
    def test_backward_reads_no_memory_that_autograd_cannot_see(self, device, route, dtype, options):
        dtypes = {"input_dtype": dtype, "state_dtype": dtype}
        with cuda.force_route(route):
            compare_after_reuse(make_layer("lstm", device=device, layers=2, **dtypes, **options))

    @pytest.mark.parametrize("route", ["cudnn", "per_step"])
    @pytest.mark.parametrize("batch_sizes", [None, [3, 2, 2]])
    def test_projection_matches_float64(self, device, route, batch_sizes):
        layer = make_layer(
            "lstm", device=device, directions=2, projection=3, batch_sizes=batch_sizes
        )
        compare_on_route(route, layer)

    @pytest.mark.parametrize("size", [1, 33, 128])
    def test_on_chip_kernel_matches_float64_at_each_tile_size(self, device, size):
        compare_on_route("on_chip", make_layer("lstm", device=device, size=size))

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("kind", CELLS)
    def test_cell_matches_float64(self, device, kind, dtype):
        compare_on_route("per_step", make_layer(kind, dtype, device, steps=1, batch=3, size=47))

    @pytest.mark.parametrize("route", cuda.ROUTES)
    @pytest.mark.parametrize("frozen", [[0], [2, 3, 4, 5]], ids=["input", "parameters"])
    def test_unwanted_gradients_are_left_out(self, device, route, frozen):
        compare_on_route(route, make_layer("gru", device=device), frozen=frozen)

    @pytest.mark.parametrize("route", cuda.ROUTES)
    @pytest.mark.parametrize("steps", [1, 2])
    def test_empty_batch_gives_zero_weight_gradients(self, device, route, steps):
        with cuda.force_route(route):
            compare_layer(make_layer("lstm", device=device, steps=steps, batch=0))

    @pytest.mark.parametrize("route", TRITON_ROUTES)
    @pytest.mark.parametrize("kind", CELLS)
    def test_nan_spreads_as_in_torch(self, device, route, kind):
        layer = make_layer(kind, device=device)
        layer.input[1, 0, 0] = torch.nan
        with cuda.force_route(route):
            found = run_op(layer, layer.weights)
        for result, expected in zip(found, run_layer(layer), strict=True):
            assert torch.equal(result.isnan(), expected.isnan())

    def test_tanh_is_accurate_near_zero_and_saturates(self, device):
        values = torch.cat([torch.logspace(-30, 30, 61), torch.linspace(0.05, 0.2, 31)])
        values = torch.cat([values, -values]).to(device)
        layer = make_layer(
            "rnn_tanh", device=device, steps=1, batch=len(values), size=1, bias=False
        )
        weights = [values.new_ones(1, 1), values.new_zeros(1, 1)]
        layer = layer._replace(input=values[None, :, None], weights=weights)
        found = run_op(layer, weights)[0].flatten()
        torch.testing.assert_close(found.double(), values.double().tanh(), rtol=5e-6, atol=0)

    @pytest.mark.parametrize("first", cuda.ROUTES)
    @pytest.mark.parametrize("second", cuda.ROUTES)
    def test_backward_may_be_asked_for_another_route_than_forward(self, device, first, second):
        layer = make_layer("lstm", device=device, steps=2)
        leaves, exact = trainable(layer), trainable(layer)
        with cuda.force_route(first):
            loss = run_op(leaves, layer.weights)[0].sum()
        with cuda.force_route(second):
            found = torch.autograd.grad(loss, leaves.tensors())
        expected = torch.autograd.grad(run_layer(exact)[0].sum(), exact.tensors())
        assert_close(found, expected, torch.float16)


class TestScan:
    @settings(max_examples=10)
    @given(
        options=st.fixed_dictionaries(
            {
                "dtype": st.sampled_from(DTYPES),
                "steps": st.integers(1, 9),
                "batch": st.integers(1, 3),
                "size": st.sampled_from([1, 5, 16]),
                "directions": st.integers(1, 2),
                "skip": st.sampled_from(["input", "gate", None]),
                "state_dtype": st.sampled_from(DTYPES),
                **dict.fromkeys(
                    ["step_weights", "scale", "dropout", "padding", "tanh", "strided"],
                    st.booleans(),
                ),
            }
        ),
        half_output=st.booleans(),
    )
    def test_any_scan_matches_float64(self, device, options, half_output):
        torch.manual_seed(0)
        compare_scan(make_scan(device=device, **options), half_output)

    @pytest.mark.parametrize("skip", ["input", "gate", None])
    def test_every_option_at_once_matches_float64(self, device, skip):
        options = dict.fromkeys(["scale", "dropout", "padding", "tanh", "strided"], True)
        options |= {"steps": 10, "batch": 3, "size": 23, "directions": 2}
        scan = make_scan(torch.float32, device, skip=skip, step_weights=skip == "gate", **options)
        compare_scan(scan)

    def test_empty_batch_gives_zero_weight_gradients(self, device):
        compare_scan(make_scan(device=device, batch=0))

    def test_nan_spreads_as_in_torch_and_not_from_padding(self, device):
        scan = make_scan(device=device, padding=True)
        scan.pad_mask.fill_(False)[1, 0] = True
        scan.gates[1] = torch.nan
        for result, expected in zip(sru_scan(*scan, False, False), run_scan(scan), strict=False):
            assert torch.equal(result.isnan(), expected.isnan())
