import copy
import gc
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import fxcast
from tests.capture.helpers import Compiled, Wrapper, assert_matches_torch, assert_near
from tests.marks import slow
from tests.programs import compiled, dtypes, error

KINDS = ["lstm", "gru", "rnn_tanh", "rnn_relu"]


def build(kind, *args, **kwargs):
    if kind.startswith("rnn"):
        return nn.RNN(*args, nonlinearity=kind.removeprefix("rnn_"), **kwargs)
    return {"lstm": nn.LSTM, "gru": nn.GRU}[kind](*args, **kwargs)


def random_state(module, *batch, requires_grad=False):
    def part(size):
        layers = module.num_layers * (1 + module.bidirectional)
        return torch.randn(layers, *batch, size, requires_grad=requires_grad)

    if isinstance(module, nn.LSTM):
        return part(module.proj_size or module.hidden_size), part(module.hidden_size)
    return part(module.hidden_size)


@st.composite
def cases(draw):
    def flag():
        return draw(st.booleans())

    kind, layers = draw(st.sampled_from(KINDS)), draw(st.integers(1, 3))
    input_size, hidden_size = draw(st.integers(1, 9)), draw(st.integers(2, 19))
    options = {"bias": flag(), "batch_first": flag(), "bidirectional": flag()}
    if kind == "lstm":
        options["proj_size"] = draw(st.integers(0, hidden_size - 1)) * flag()
    if layers > 1:
        # Dropping everything is the one rate at which every random stream agrees.
        options["dropout"] = draw(st.sampled_from([0.0, 1.0]))
    torch.manual_seed(draw(st.integers(0, 999)))
    module = build(kind, input_size, hidden_size, layers, **options).train(flag())
    frozen = draw(st.sampled_from(["nothing", "weight_hh", "bias", "_l"]))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(frozen not in name)

    layout = draw(st.sampled_from(["batched", "unbatched", "padded", "list", "packed"]))
    lengths, is_sorted = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)), flag()
    lengths = sorted(lengths, reverse=True) if is_sorted else lengths
    batch_first, steps = options["batch_first"], max(lengths) + flag()
    batch = () if layout == "unbatched" else (len(lengths),)
    state = random_state(module, *batch, requires_grad=flag()) if flag() else None
    shape = (*batch, steps) if batch_first else (steps, *batch)
    input = torch.randn(*shape, input_size, requires_grad=flag())
    total_length, pads = steps if flag() else None, flag()

    def run(module, input, lengths, state):
        if layout == "padded":
            input = rnn.pack_padded_sequence(input, lengths, batch_first, is_sorted)
        elif layout == "list":
            input = rnn.pack_sequence(input, is_sorted)
        output, state = module(input, state)
        if pads and isinstance(output, rnn.PackedSequence):
            output = rnn.pad_packed_sequence(output, batch_first, -1.0, total_length)
        return output, state

    if layout == "list":
        input = [torch.randn(n, input_size, requires_grad=input.requires_grad) for n in lengths]
    elif layout == "packed":
        input = rnn.pack_padded_sequence(input, lengths, batch_first, is_sorted)
    lengths = torch.tensor(lengths) if flag() else lengths
    return kind, Wrapper(module, run), (input, lengths, state), draw(st.sampled_from([None, True]))


def check_case(case, compiler):
    kind, model, args, dynamic = case
    torch._dynamo.reset()
    compiled = Compiled(model, compiler, dynamic=dynamic)
    assert_matches_torch(compiled, model, *args)
    assert (len(compiled.graphs), compiled.count(kind)) == (1, 1)


@pytest.mark.parametrize(
    ("compiler", "examples"),
    [("eager", 8), slow("eager", 25), slow("aot_eager", 20), slow("inductor", 3)],
)
def test_every_option_matches_float64(compiler, examples):
    settings(max_examples=examples)(given(cases())(lambda case: check_case(case, compiler)))()


@pytest.mark.parametrize("kind", KINDS)
def test_a_bare_module_is_one_node(kind):
    module = build(kind, 5, 7, 2, bidirectional=True)
    compiled = Compiled(module)
    assert_matches_torch(compiled, module, torch.randn(4, 3, 5, requires_grad=True))
    assert compiled.count(kind) == 1


def test_the_entry_point_captures_too():
    module = nn.GRU(5, 7)
    compiled = torch.compile(module, backend="fxcast", fullgraph=True)
    assert_matches_torch(compiled, module, torch.randn(4, 3, 5))


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_one_graph_serves_every_length(dynamic, graphs):
    module = nn.GRU(5, 7, 2, dropout=0.5).eval()
    compiled = Compiled(module, dynamic=dynamic)
    for steps in (4, 9, 2, 60):
        assert_matches_torch(compiled, module, torch.randn(steps, 3, 5))
    assert len(compiled.graphs) == graphs


def test_dropout_acts_between_layers_in_training():
    module, input = nn.GRU(5, 7, 2, dropout=0.5), torch.randn(4, 3, 5)
    compiled = Compiled(module, "eager")
    (first, state), (second, other_state) = compiled(input), compiled(input)
    assert torch.equal(state[0], other_state[0])
    assert not torch.equal(first, second)
    assert first.count_nonzero() == first.numel()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "rnn_tanh"])
def test_direct_calls_are_captured(kind, packed):
    function = getattr(torch, kind)

    def run(module, input, state):
        module._update_flat_weights()
        if packed:
            data, sizes = input.data, input.batch_sizes
            return function(data, sizes, state, module._flat_weights, True, 1, 0.0, False, False)
        options = {"train": False, "bidirectional": False, "batch_first": False}
        return function(input, state, module._flat_weights, True, 1, dropout=0.0, **options)

    model, input = Wrapper(build(kind, 5, 7), run), torch.randn(4, 3, 5)
    input = rnn.pack_padded_sequence(input, [4, 2, 2]) if packed else input
    compiled = Compiled(model, "eager")
    assert_matches_torch(compiled, model, input, random_state(model.module, 3))
    assert compiled.count(kind) == 1


class Flattening(nn.LSTM):
    def forward(self, input):
        self.flatten_parameters()
        return super().forward(input, hx=None)[0] * 2


class ScalingFlatWeights(nn.LSTM):
    def forward(self, input):
        self._flat_weights = [getattr(self, name) / 2 for name in self._flat_weights_names]
        return super().forward(input)


class WeightDrop(nn.Module):
    def __init__(self, module, probability=1.0):
        super().__init__()
        self.module, self.probability = module, probability
        self.raw = module.weight_hh_l0
        del module.weight_hh_l0

    def forward(self, input):
        self.module.weight_hh_l0 = F.dropout(self.raw, self.probability) + self.raw / 2
        return self.module(input)


def checkpointed(module):
    return Wrapper(module, lambda module, input: checkpoint(module, input, use_reentrant=False))


def functional(module, input):
    halved = {name: weight / 2 for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, halved, (input,))


VARIANTS = {
    "subclass": lambda: Flattening(5, 7),
    "flat weights written": lambda: ScalingFlatWeights(5, 7),
    "weight dropout": lambda: WeightDrop(nn.LSTM(5, 7)),
    "old weight norm": lambda: nn.utils.weight_norm(nn.LSTM(5, 7), "weight_hh_l0"),
    "weight norm": lambda: parametrizations.weight_norm(nn.LSTM(5, 7), "weight_ih_l0"),
    "checkpoint": lambda: checkpointed(Flattening(5, 7)),
    "checkpoint and weight norm": lambda: checkpointed(VARIANTS["weight norm"]()),
    "functional call": lambda: Wrapper(nn.LSTM(5, 7), functional),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_are_read_as_torch_reads_them(variant):
    model, reference = VARIANTS[variant](), VARIANTS[variant]()
    compiled = Compiled(model)
    for _ in range(3):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        reference.load_state_dict(model.state_dict())
        assert_matches_torch(compiled, model, torch.randn(4, 3, 5), reference=reference)
    assert (len(compiled.graphs), compiled.count("lstm")) == (1, 1)


def test_weight_dropout_does_not_depend_on_when_the_first_weight_is_collected():
    module, input = nn.LSTM(5, 7), torch.randn(4, 3, 5)
    first = [module.weight_hh_l0]
    model = WeightDrop(module)
    model.raw = nn.Parameter(model.raw.data)
    model.module.weight_hh_l0 = model.raw / 2
    compiled = Compiled(model, "eager")
    compiled(input)
    first.clear()
    gc.collect()
    compiled(input)
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize("names", [["weight_hh_l0"], ["weight_hh_l0", "weight_ih_l0"]])
def test_spectral_norm_iterates_as_often_as_in_torch(names):
    model, reference, input = nn.GRU(16, 32), nn.GRU(16, 32), torch.randn(4, 3, 16)
    for name, module in itertools.product(names, (model, reference)):
        parametrizations.spectral_norm(module, name)
    for buffer in model.buffers():
        buffer.normal_()
    reference.load_state_dict(model.state_dict())
    compiled = Compiled(model, "eager")
    for _ in range(2):
        compiled(input), reference(input)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-3, rtol=0)


def test_a_replaced_parameter_is_seen():
    module, input = nn.GRU(5, 7), torch.randn(4, 3, 5)
    compiled = Compiled(module, "eager")
    compiled(input)
    module.load_state_dict(nn.GRU(5, 7).state_dict(), assign=True)
    assert_matches_torch(compiled, module, input)


def test_float64_stays_exact():
    module, input = nn.LSTM(5, 7).double(), torch.randn(4, 3, 5, dtype=torch.float64)
    torch.testing.assert_close(Compiled(module, "eager")(input), module(input))


def test_a_state_of_another_dtype_is_refused():
    compiled = Compiled(nn.GRU(5, 7), "eager", fullgraph=False)
    with pytest.raises(RuntimeError, match="same dtype"):
        compiled(torch.randn(4, 3, 5), torch.randn(1, 3, 7).half())


def test_under_autocast_a_half_input_gives_half_results():
    module, input = nn.GRU(5, 7), torch.randn(4, 3, 5).bfloat16()
    with torch.autocast("cpu"):
        found = Compiled(module, "eager")(input)
    assert [result.dtype for result in found] == [torch.bfloat16] * 2
    assert_near([x.float() for x in found], module(input.float()), torch.finfo(input.dtype).eps)
    with torch.autocast("cpu", torch.float16):
        compiled(module)(input)
    assert dtypes(fxcast.report(), "gru")[-1] == "float16"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_inside", [False, True])
def test_under_autocast_the_report_has_the_dtype_that_the_weights_are_read_in(dtype, is_inside):
    def inside(x):
        with torch.autocast("cpu", dtype):
            return module(x)

    module, input = nn.GRU(5, 7), torch.randn(4, 3, 5)
    call = compiled(inside) if is_inside else torch.autocast("cpu", dtype)(compiled(module))
    found = call(input)[0]
    rounded = module.state_dict() | {
        x: y.to(dtype) for x, y in module.state_dict().items() if "weight" in x
    }
    module.load_state_dict(rounded)
    assert error(found, module(input)[0]) < 1e-5
    assert dtypes(fxcast.report(), "gru") == [str(dtype).removeprefix("torch.")]


def test_complex_modules_are_left_to_torch():
    module = nn.RNN(5, 7, dtype=torch.complex64)
    input = torch.randn(4, 3, 5, dtype=torch.complex64)
    torch.testing.assert_close(Compiled(module, "eager", fullgraph=False)(input), module(input))


BAD_ARGUMENTS = {
    "state shape": lambda module: (torch.randn(4, 3, 5), random_state(module, 2)),
    "state rank": lambda module: (torch.randn(4, 3, 5), random_state(module)),
    "unbatched state rank": lambda module: (torch.randn(4, 5), random_state(module, 1)),
    "input size": lambda module: (torch.randn(4, 3, 6),),
    "input rank": lambda module: (torch.randn(5),),
    "dtype": lambda module: (torch.randn(4, 3, 5).double(),),
    "zero length": lambda module: (torch.randn(0, 3, 5),),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "rnn_tanh"])
@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_bad_arguments_raise_what_torch_raises(fault, kind, fullgraph):
    module = build(kind, 5, 7)
    args = BAD_ARGUMENTS[fault](module)
    with pytest.raises((RuntimeError, ValueError)) as eager:
        copy.deepcopy(module)(*args)
    # Under fullgraph, Dynamo quotes any exception that it meets in a RuntimeError of its own.
    with pytest.raises(
        RuntimeError if fullgraph else eager.type, match=re.escape(str(eager.value))
    ):
        Compiled(module, "eager", fullgraph)(*args)


@pytest.mark.parametrize("state", [torch.zeros(2, 1, 3, 7), (torch.zeros(1, 3, 7),) * 3])
def test_an_lstm_state_that_is_no_pair_raises(state):
    with pytest.raises(RuntimeError, match="two hidden states"):
        Compiled(build("lstm", 5, 7), "eager")(torch.randn(4, 3, 5), state)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_length_that_depends_on_data_can_be_one_but_not_zero(compiler):
    model = Wrapper(nn.GRU(4, 6), lambda gru, x, keep: gru(x[keep]))
    compiled, x = Compiled(model, compiler), torch.randn(5, 2, 4, requires_grad=True)
    for count in (3, 1):
        assert_matches_torch(compiled, model, x, torch.arange(5) < count)
    assert compiled.count("gru") == 1
    with pytest.raises(RuntimeError, match="larger than 0"):
        compiled(x, torch.arange(5) < 0)
