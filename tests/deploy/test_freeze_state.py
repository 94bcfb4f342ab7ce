"""Saving, copying, moving and writing a frozen model's weights."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.formats import PLAIN, Flat, Pairs, Panels
from fxcast.runtime import frozen
from fxcast.runtime.frozen import FrozenWeight
from tests.deploy.frozen import (
    assert_equal,
    compiled,
    frozen_names,
    quick_collections,  # noqa: F401
    with_rounded,
)
from tests.marks import slow

INPUT = torch.linspace(-1, 1, 4 * 3 * 24).view(4, 3, 24)
MATRICES = {"first.weight", "lstm.weight_ih_l0", "lstm.weight_hh_l0"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.lstm = nn.Linear(24, 24), nn.Linear(24, 24), nn.LSTM(24, 20)
        self.second.weight = self.first.weight

    def forward(self, input):
        return self.lstm(self.second(self.first(input)))[0]


@pytest.fixture(scope="module")
def pair():
    model = Model()
    return with_rounded(model, MATRICES), fxcast.freeze(model, INPUT)


@pytest.fixture
def reference(pair):
    return pair[0]


@pytest.fixture
def model(pair):
    return copy.deepcopy(pair[1])


def test_the_state_dict_is_plain_half_and_loads_into_a_float32_model(model, reference):
    state, expected = model.state_dict(), reference.state_dict()
    assert list(state) == list(expected)
    assert_equal(state, {key: x.half() if x.dim() > 1 else x for key, x in expected.items()})
    assert all(type(x) is torch.Tensor and x.is_contiguous() for x in state.values())
    assert state["first.weight"] is state["second.weight"]
    assert model.lstm.state_dict()["weight_hh_l0"].dtype == torch.float16
    (fresh := Model()).load_state_dict(state)
    assert_equal(fresh.state_dict(), expected)


def test_safetensors_holds_it(model, reference, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(model, path := str(tmp_path / "model.safetensors"))
    safetensors.load_model(fresh := Model(), path)
    assert_equal(fresh.state_dict(), reference.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_a_frozen_model_and_its_graphs(model, assign):
    run, other = compiled(model), Model().requires_grad_(False)
    run(INPUT)
    for state in (other.state_dict(), fxcast.freeze(copy.deepcopy(other), INPUT).state_dict()):
        model.load_state_dict(state, assign=assign)
        assert frozen_names(model) >= MATRICES
        assert_equal(run(INPUT), compiled(other.eval())(INPUT))


@pytest.mark.parametrize("assign", [False, True])
def test_a_value_outside_the_range_is_not_loaded(model, reference, assign):
    state = reference.state_dict() | {"lstm.weight_hh_l0": torch.full((80, 20), 1e6)}
    with pytest.raises(RuntimeError, match=r"outside the range of torch\.float16"):
        model.load_state_dict(state, assign=assign)
    torch.testing.assert_close(model(INPUT), reference(INPUT))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_is_frozen_tied_and_its_own(model, reference, duplicate):
    twin = duplicate(model)
    model.first.weight.zero_()
    assert frozen_names(twin) == MATRICES and twin.first.weight is twin.second.weight
    assert twin.lstm.weight_hh_l0.rounded.shape == model.lstm.weight_hh_l0.rounded.shape
    torch.testing.assert_close(twin(INPUT), reference(INPUT))
    assert twin.state_dict()["first.weight"].dtype == torch.float16
    assert twin.to("cpu").eval() is twin


def test_a_pickle_names_only_what_is_meant_to_stay(model):
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(model))).load()
    hooks = "convert_module", "keep_frozen", "refuse_script", "save_plain"
    assert {name for name in named if name.startswith("fxcast.")} == {
        *(f"fxcast.deploy.frozen_modules.{name}" for name in hooks),
        *(f"fxcast.policy.frozen.{name}" for name in ("Frozen", "Place", "Places", "Rules")),
        "fxcast.deploy.no_training.FrozenTrain",
        "fxcast.policy.Policy",
        "fxcast.runtime.frozen.load",
    }


def test_a_pickle_holds_no_packed_layout(model, reference):
    _, (values, *_) = model.lstm.weight_hh_l0.__reduce_ex__(2)
    assert_equal(values, reference.lstm.weight_hh_l0.half())


def test_it_moves_after_it_was_compiled(model):
    run = compiled(model)
    before, weight = run(INPUT), model.first.weight
    model.lstm.cpu()
    assert_equal(run.to("cpu").float().share_memory()(INPUT), before)
    assert model.first.weight.rounded.is_shared()
    nn.Sequential(model).to("meta")
    assert frozen_names(model) == MATRICES and model.first.weight is model.second.weight
    assert model.first.weight is weight and weight.is_meta and weight.rounded.shape == (24, 24)
    assert model(INPUT.to("meta")).shape == before.shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_another_dtype_gives_plain_weights_that_are_still_tied(model, reference, dtype):
    model.to(dtype)
    assert not frozen_names(model) and model.first.weight is model.second.weight
    assert_equal(model(INPUT.to(dtype)), copy.deepcopy(reference).to(dtype)(INPUT.to(dtype)))


FORMATS = [PLAIN, Panels(0), Panels(1), Panels(0, 2), Pairs(0), Pairs(1), Pairs(0, 2)]
INDICES = torch.tensor([[0, 35], [17, 17]])
READS = [
    lambda w: w + 0,
    lambda w: w.t()[3:, ::2].sum(0),
    lambda w: torch.cat(w.chunk(2), 1),
    lambda w: w.flatten()[7:30] * 2,
    lambda w: w.expand(2, -1, -1).clone(),
    lambda w: w[INDICES],
    lambda w: F.embedding(INDICES, w),
    lambda w: F.embedding(INDICES[0, 1], w),
    lambda w: F.linear(INPUT[..., :21], w, w[:, 0]),
    lambda w: F.linear(INPUT[:, 1:, :21], w),
    lambda w: torch.addmm(INPUT[0, 0, :21], INPUT.view(8, 36), w),
    lambda w: torch.addmm(INPUT[0, 0, :21], INPUT.view(8, 36), w, alpha=2),
    lambda w: w @ w.t(),
    lambda w: w.double(),
    lambda w: w.view(torch.int32),
    lambda w: torch.tensor(w.tolist()),
    lambda w: torch.from_numpy(w.detach().cpu().numpy()),
    lambda w: torch.from_dlpack(w.detach()),
]
WRITES = [
    lambda w: w.mul_(2),
    lambda w: w[3].zero_(),
    lambda w: w.data.t()[2:5].fill_(1),
    lambda w: w.__setitem__(INDICES, 0.5),
    lambda w: setattr(w, "data", w * 4),
    lambda w: torch.neg(w, out=w),
    lambda w: torch._foreach_mul_([w], 0.5),
]


def weights(format):
    values = torch.randn(36, 21).bfloat16().float()
    return frozen.as_parameter(FrozenWeight.of(values, torch.bfloat16, format.key)), values


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_frozen_weight_reads_and_writes_as_a_plain_one(format, mode):
    weight, values = weights(format)
    with mode():
        for read in READS:
            torch.testing.assert_close(read(weight), read(values))
        for write in WRITES:
            write(weight), write(values)
            assert_equal(weight.clone(), values)
        with pytest.raises(RuntimeError, match="shape or the memory of a frozen weight"):
            weight.t_()


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_data_that_is_swapped_out_can_be_put_back(format):
    (weight, values), (_, averaged) = weights(format), weights(format)
    backup = weight.data
    weight.data = averaged.bfloat16()
    assert_equal(weight.clone(), averaged)
    for refused in (averaged.half(), averaged[1:]):
        with pytest.raises(RuntimeError, match="keeps its shape, dtype and device"):
            weight.data = refused
    with pytest.raises(BufferError, match="no float32 memory"):
        weight.__dlpack__(copy=False)
    weight.data = backup
    assert_equal(weight.clone(), values)


def test_a_compiled_model_follows_its_weights_new_data():
    model, other = fxcast.freeze(Model(), INPUT), Model()
    run = compiled(model)
    with torch.no_grad():
        run(INPUT)
        for weight, new in zip(model.parameters(), other.parameters(), strict=True):
            weight.data = new.data
        assert_equal(run(INPUT), compiled(other)(INPUT))


def test_a_write_stops_a_backward_that_would_read_it():
    model, input = fxcast.freeze(Model(), INPUT), INPUT.clone().requires_grad_()
    output = compiled(model)(input)
    model.first.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_write_in_a_graph_reaches_the_weight(compiler):
    layer = nn.Linear(21, 36, bias=False)
    layer.weight, values = weights(Panels(0))

    def doubled(input):
        layer.weight[1:].mul_(2)
        return layer(input)

    compiled(doubled, compiler)(INPUT[..., :21])
    values[1:] *= 2
    assert_equal(layer.weight.clone(), values)


def test_a_graph_is_guarded_on_the_format_without_a_call_of_python(monkeypatch):
    run = compiled(lambda weight: F.embedding(INDICES, weight))
    for format in (Panels(0), Panels(0, 3)):  # Their copies have one shape.
        weight, values = weights(format)
        assert_equal(run(weight), values[INDICES])
    monkeypatch.setattr(FrozenWeight, "__tensor_flatten__", None)
    assert_equal(run(weight), values[INDICES])


def test_copies_are_gathered_into_the_buffer_that_cudnn_reads():
    values = [torch.randn(8, 3).half(), torch.randn(8, 2).half()]
    stack = [FrozenWeight.of(x.clone(), torch.float16, PLAIN.key) for x in values]
    frozen.gather(stack, Flat("lstm", 1, True).key)
    assert stack[0].rounded.untyped_storage() is stack[1].rounded.untyped_storage()
    assert_equal([weight.half() for weight in stack], values)
    assert_equal(stack[1][2:] + 0, values[1][2:].float())


TORCHSCRIPT = {
    "script": lambda model, x: torch.jit.script(nn.Sequential(model)),
    "trace": torch.jit.trace,
    "trace of a function": lambda model, x: torch.jit.trace(lambda x: x + model.weight.sum(), x),
    "onnx": lambda model, x: torch.onnx.export(model, (x,), io.BytesIO(), dynamo=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("layer", [lambda: nn.Linear(24, 24), lambda: nn.Conv1d(3, 3, 1)])
@pytest.mark.parametrize("route", [slow(x) if x == "onnx" else x for x in TORCHSCRIPT])
def test_torchscript_refuses_it_until_its_weights_are_plain(route, layer):
    model = copy.deepcopy(fxcast.freeze(layer(), INPUT))
    with pytest.raises(RuntimeError, match=r"TorchScript.*fxcast\.freeze.*fxcast\.export"):
        TORCHSCRIPT[route](model, INPUT)
    TORCHSCRIPT[route](model.double().float(), INPUT)
