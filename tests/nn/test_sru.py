import copy
import inspect
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import rnn

from fxcast.errors import FxcastWarning
from fxcast.nn import SRU, SRUCell
from tests.capture.helpers import (
    Compiled,
    assert_matches_torch,
    assert_near,
    results_and_gradients,
)
from tests.marks import slow, sru_package

pytestmark = pytest.mark.filterwarnings("ignore:Running SRU on CPU", "ignore:.*is deprecated")

FLAGS = [
    "bidirectional",
    "use_tanh",
    "layer_norm",
    "has_skip_term",
    "rescale",
    "v1",
    "nn_rnn_compatible_return",
    "proj_input_to_hidden_first",
    "normalize_after",
]
OPTIONS = st.fixed_dictionaries(
    {
        "input_size": st.sampled_from([4, 5, 8]),
        "hidden_size": st.just(4),
        "num_layers": st.integers(1, 3),
        "dropout": st.sampled_from([0.0, 0.3]),
        "rnn_dropout": st.sampled_from([0.0, 0.2]),
        "projection_size": st.sampled_from([0, 3, 6]),
        "highway_bias": st.sampled_from([0.0, -2.0]),
        "weight_c_init": st.sampled_from([None, 0.5]),
        **dict.fromkeys(FLAGS, st.booleans()),
    }
)


@pytest.fixture(scope="module")
def package():
    return sru_package()


def assert_matches_package(ours, theirs, *args):
    ours.load_state_dict(theirs.state_dict())
    assert_matches_torch(ours, ours, *args, reference=theirs, tolerance=1e-4)


@pytest.mark.parametrize("ours", [SRU, SRUCell])
def test_arguments_and_defaults_are_the_packages(package, ours):
    def arguments(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = getattr(package, ours.__name__)
    assert arguments(ours) == arguments(theirs)
    assert arguments(ours.forward) == arguments(theirs.forward)


@settings(max_examples=40)
@given(options=OPTIONS)
def test_a_seed_gives_the_packages_initial_weights(package, options):
    models = []
    for cls in (SRU, package.SRU):
        torch.manual_seed(0)
        models.append(cls(**options))
    torch.testing.assert_close(*(model.state_dict() for model in models))
    ours, theirs = ([(n, p.requires_grad) for n, p in m.named_parameters()] for m in models)
    assert ours == theirs


@settings(max_examples=40)
@given(options=OPTIONS, training=st.booleans(), has_state=st.booleans(), has_mask=st.booleans())
def test_results_and_gradients_match_the_package(package, options, training, has_state, has_mask):
    torch.manual_seed(0)
    ours, theirs = SRU(**options).train(training), package.SRU(**options).train(training)
    input = torch.randn(5, 3, ours.input_size, requires_grad=True)
    c0 = torch.randn(ours.num_layers, 3, ours.output_size, requires_grad=True)
    mask = torch.rand(5, 3) < 0.3
    assert_matches_package(
        ours, theirs, input, c0 if has_state else None, mask if has_mask else None
    )


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_two_dimensional_input_is_one_step(package, bidirectional):
    ours, theirs = (cls(4, 4, bidirectional=bidirectional) for cls in (SRUCell, package.SRUCell))
    assert_matches_package(ours, theirs, torch.randn(3, 4, requires_grad=True))


class GatesAndWeights(nn.Linear):
    def forward(self, input):
        return super().forward(input).split([12, 8], -1)


@pytest.mark.parametrize("custom", [lambda: nn.Linear(4, 12), lambda: GatesAndWeights(4, 20)])
def test_a_custom_module_computes_the_gates(package, custom):
    ours, theirs = SRU(4, 4, custom_m=custom()), package.SRU(4, 4, custom_m=[custom(), custom()])
    assert_matches_package(ours, theirs, torch.randn(5, 3, 4, requires_grad=True))


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1]])
def test_packed_input_matches_the_package(package, lengths):
    ours, theirs = (cls(5, 4, bidirectional=True) for cls in (SRU, package.SRU))
    sequences = [torch.randn(n, 5, requires_grad=True) for n in lengths]
    packed = rnn.pack_sequence(sequences, enforce_sorted=False)
    assert_matches_package(ours, theirs, packed, torch.randn(2, len(lengths), 8))


def test_a_stored_state_dict_of_the_package_gives_its_stored_results():
    stored = json.loads(Path(__file__).with_name("sru_2_6_0.json").read_text())
    model = SRU(**stored["options"])
    model.load_state_dict({name: torch.tensor(x) for name, x in stored["state_dict"].items()})
    expected = [torch.tensor(result) for result in stored["results"]]
    assert_near(model(torch.tensor(stored["input"])), expected, 1e-5)


VERSION_3 = json.loads(Path(__file__).with_name("sru_3_0_0.json").read_text())
"""Made by sru 3.0.0.dev6. The last has a square weight, which would also load untransposed."""


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("stored", VERSION_3, ids=["plain", "projected", "square"])
def test_a_checkpoint_of_version_3_gives_its_stored_results(stored, assign):
    model = nn.Sequential(SRU(**stored["options"]))
    state = {f"0.{name}": torch.tensor(x) for name, x in stored["state_dict"].items()}
    keys = list(state)
    model.load_state_dict(state, assign=assign)
    assert list(state) == keys
    expected = [torch.tensor(result) for result in stored["results"]]
    assert_near(model(torch.tensor(stored["input"])), expected, 1e-5)


def test_a_transform_module_of_version_3_loads_into_custom_m():
    stored = VERSION_3[1]
    gates = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 9, bias=False))
    model = SRU(**stored["options"], custom_m=gates)
    model.load_state_dict({name: torch.tensor(x) for name, x in stored["state_dict"].items()})
    expected = [torch.tensor(result) for result in stored["results"]]
    assert_near(model(torch.tensor(stored["input"])), expected, 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_a_checkpoint_of_version_3_with_another_projection_is_refused(strict):
    state = {name: torch.tensor(x) for name, x in VERSION_3[1]["state_dict"].items()}
    with pytest.raises(RuntimeError, match="with the checkpoint's projection_size"):
        SRU(3, 3, 1).load_state_dict(state, strict=strict)


@pytest.mark.parametrize("half_output", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_keeps_the_cell_in_float32(dtype, half_output):
    model, input = SRU(5, 8, amp_recurrence_fp16=half_output), torch.randn(6, 3, 5)
    expected = results_and_gradients(model, model, (input,))
    hidden, *rest = results_and_gradients(
        torch.autocast("cpu", dtype)(model.forward), model, (input,)
    )
    assert hidden.dtype == (dtype if half_output else torch.float32)
    assert_near([hidden.float(), *rest], expected, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("packed", [slow(False), True])
def test_one_compiled_graph_serves_every_length(packed):
    model = SRU(5, 4, bidirectional=True, layer_norm=True, nn_rnn_compatible_return=True)
    compiled = Compiled(model, dynamic=True)
    for lengths in ([7, 6, 2], [9, 3, 1]):
        input = torch.randn(lengths[0], 3, 5, requires_grad=True)
        input = rnn.pack_padded_sequence(input, lengths) if packed else input
        assert_matches_torch(compiled, model, input)
    assert (len(compiled.graphs), compiled.count("sru")) == (1, 2)


def test_another_backend_compiles_it_whole():
    model = SRU(5, 4)
    packed = rnn.pack_padded_sequence(torch.randn(4, 3, 5), [4, 2, 1])
    assert_matches_torch(torch.compile(model, backend="aot_eager", fullgraph=True), model, packed)


def test_symbolic_trace_leaves_the_state_and_the_mask_optional():
    model = SRU(5, 4, dropout=0.3, rnn_dropout=0.1, rescale=True, nn_rnn_compatible_return=True)
    traced, input = torch.fx.symbolic_trace(model), torch.randn(6, 3, 5)
    for args in ((input,), (input, torch.randn(2, 3, 4), torch.rand(6, 3) < 0.3)):
        assert_matches_torch(traced, model, *args, tolerance=1e-5)


def test_export_leaves_the_length_free():
    model = SRU(5, 4, bidirectional=True)
    shapes = {"input": {0: torch.export.Dim("steps")}}
    exported = torch.export.export(model, (torch.randn(6, 3, 5),), dynamic_shapes=shapes).module()
    input = torch.randn(11, 3, 5)
    assert_near(exported(input), copy.deepcopy(model).double()(input.double()), 1e-5)


def test_repr_shows_what_differs_from_the_defaults():
    assert "SRUCell(5, 4, dropout=0.5, rescale=False)" in repr(SRU(5, 4, dropout=0.5))


def test_a_custom_module_that_cannot_be_reset_warns():
    with pytest.warns(FxcastWarning, match="Sequential has no reset_parameters"):
        SRUCell(4, 4, custom_m=nn.Sequential(nn.Linear(4, 12)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SRU(5, 4)(torch.randn(3, 5)), ValueError, "got 2 dimensions"),
        (lambda: SRUCell(5, 4)(torch.randn(5)), ValueError, "got 1 dimensions"),
        (lambda: SRU(5, 4)(torch.randn(6, 3, 7)), RuntimeError, "Expected 5, got 7"),
        (lambda: SRU(5, 4)(torch.randn(6, 3, 5), torch.randn(3, 3, 4)), RuntimeError, "c0 of"),
        (lambda: SRU(5, 4)(torch.randn(6, 3, 5), None, torch.ones(3, 6)), RuntimeError, "mask_pad"),
        (lambda: SRU(5, 4)(torch.randn(6, 3, 5), None, torch.ones(6)), RuntimeError, "mask_pad"),
        (lambda: SRU(5, 4)(torch.randn(6, 3, 5), (None, None)), TypeError, "c0 is one tensor"),
        (lambda: SRU(4, 4, custom_m=nn.ModuleList([nn.ReLU()])), ValueError, "1 modules for 2"),
        (lambda: SRU(5, 4, dropout=1.0), ValueError, "dropout must be"),
        (lambda: SRU(5, 0), ValueError, "must be positive"),
        (lambda: SRU(5, 4, 0), ValueError, "num_layers must be positive"),
        (lambda: SRU(4, 4, custom_m=[nn.Linear(4, 12)]), ValueError, "1 modules for 2 layers"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_dynamo_stays_out_of_the_op_when_a_stance_runs_the_module_uncompiled():
    sru, input = SRU(8, 8, 1), torch.randn(17, 3, 8)
    holder = type("Holder", (nn.Module,), {"forward": lambda self, x: self.sru(x)[0]})()
    holder.sru = sru
    call = torch.compile(holder, backend="aot_eager")
    with torch.compiler.set_stance("eager_then_compile"):
        for _ in range(3):
            torch.testing.assert_close(call(input), sru(input)[0])
