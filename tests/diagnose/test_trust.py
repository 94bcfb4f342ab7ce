"""Cases in which a diagnosis could look clean, or speak of another program than the user's."""

import array
import collections
import dataclasses
import functools
import math
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.programs import compiled, dtypes, inductor, net, rows, traced


def logarithm(self, x):
    return self.head(self.fc(x).log())


@pytest.mark.parametrize(
    ("culprit", "text"),
    [
        ("weight", "is linear in head. The weight head.weight is not"),
        ("input", "is linear in fc. The input 0 is not"),
        ("op", "is log in the model itself."),
    ],
)
def test_a_model_that_fails_in_float32_gets_no_clean_bill(culprit, text):
    model, x = net(logarithm, head=nn.Linear(16, 1)), rows()
    nn.init.constant_(model.fc.bias, -9 if culprit == "op" else 9)
    {"weight": model.head.weight.data, "input": x, "op": rows()}[culprit][:, 0] = math.nan
    result = fxcast.compare(model, x)
    assert result.first_problem.kind == "fails in float32" and math.isinf(result.error)
    assert text in result.float32_failure and "float32 fails too" in str(result)
    with pytest.raises(ValueError, match="float32 fails too"):
        fxcast.calibrate(model, [x])


@pytest.mark.parametrize("mask", [math.inf, -math.inf])
def test_a_mask_in_an_output_is_no_failure(mask):
    result = fxcast.compare(net(lambda self, x: self.fc(x).masked_fill(x > 0, mask)), rows())
    assert result.first_problem is None and not result.float32_failure


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.fc(x).log().argmax(-1),
        lambda self, x: (0 * self.fc(x).sigmoid()).log().sum(),
    ],
)
def test_a_failure_is_seen_behind_an_index_and_in_an_infinite_loss(forward):
    assert "log in the model itself" in fxcast.compare(net(forward), rows()).float32_failure


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_model_that_is_half_already_is_not_blamed_on_float32(is_stored):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), 1e3 * rows()
    model[0].weight.data *= 1e3
    model, x = (model.half(), x.half()) if is_stored else (traced(model), x)
    with pytest.raises(ValueError, match=r"runs in float16 by itself.*model\.float\(\)"):
        fxcast.calibrate(model, [x])


def test_a_batch_whose_loss_is_nan_is_judged_by_its_other_outputs():
    model = net(lambda self, x, y: (z := self.fc(x), nn.functional.cross_entropy(z, y)))
    with pytest.warns(UserWarning, match="only the finite outputs"):
        assert fxcast.calibrate(model, [(rows(), torch.full([4], -100))]) == fxcast.Policy()


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_lists_and_arrays_are_measured_as_tensors_are(convert):
    model, x = nn.Linear(16, 16), rows(32)
    found = fxcast.compare(lambda x: {"scores": convert(model(x).detach()), "count": 32}, x)
    assert found.error == pytest.approx(fxcast.compare(model, x).error)


def test_a_few_metrics_in_a_list_count_one_by_one():
    model = nn.Linear(16, 16, bias=False)
    assert fxcast.compare(lambda x: [model(x).norm().item(), 128.0], 1e-9 * rows()).error == 1


def test_logits_that_are_all_nan_are_not_excused_by_a_number_beside_them():
    model = net(lambda self, x: (self.fc(x).bfloat16().float().abs().neg().log(), 0.5))
    result = fxcast.compare(model, rows())
    assert result.error == math.inf and "float32 fails too" in result.float32_failure


def test_an_attribute_is_not_taken_for_the_global_of_its_name(monkeypatch):
    monkeypatch.setitem(globals(), "fc", torch.compile(nn.Linear(16, 16), **OPTIONS))
    model = net(None)
    assert fxcast.compare(lambda x: model.fc(x), rows()).dtype == torch.float16
    assert fxcast.compare(lambda x: [fc(x) for _ in "a"], rows()).dtype == torch.bfloat16  # noqa: F821


@pytest.mark.filterwarnings("error::fxcast.errors.FxcastWarning")
def test_sizes_that_grow_are_no_divergence():
    model = net(lambda self, ids: self.fc(self.words(ids)), words=nn.Embedding(20, 16))

    def generate(ids):
        for _ in range(4):
            if (token := model(ids)[-1:].argmax(-1)).item() < 0:
                break
            ids = torch.cat([ids, token])
        return ids

    result = fxcast.compare(generate, torch.arange(5))
    assert result.error == 0 and result.first_problem is None
    assert {row.dtype for row in result.rows if row.op == "linear"} == {"float16"}


def test_a_failure_of_float32_does_not_hide_an_overflow():
    result = fxcast.compare(net(lambda self, x: (x.log(), self.fc(x))), 1e6 * rows())
    assert "float32 fails too" in str(result) and "linear in fc overflows" in str(result)


def test_near_ties_in_a_ranking_are_shown_and_need_no_pin():
    model = net(lambda self, x: (y := self.head(x), y.topk(20)[1]), head=nn.Linear(16, 2000))
    x = rows(64)
    assert "In an integer output" in str(fxcast.compare(model, x))
    assert not fxcast.calibrate(model, [x]).pins


def test_a_pin_on_a_modules_own_call_spares_its_children():
    def forward(self, x):
        hidden = self.fc(x)
        return nn.functional.linear(hidden, self.large)

    model = nn.Sequential(net(forward, large=nn.Parameter(1e5 * rows())))
    policy = fxcast.calibrate(model, [rows()])
    assert dtypes(fxcast.explain(model, rows(), policy=policy), "linear") == ["float16", "float32"]


@pytest.mark.parametrize("diagnose", [fxcast.compare, fxcast.calibrate])
def test_a_rule_that_matches_nothing_warns(diagnose):
    with pytest.warns(UserWarning, match="'typo' matches nothing"):
        diagnose(nn.Linear(16, 16), [rows()], policy=fxcast.Policy(float_modules="typo"))


OPTIONS = {"backend": "fxcast", "options": {"compiler": "eager", "dtype": "bf16"}}


def in_place(model):
    model.compile(**OPTIONS)
    return model


class Trainer:
    def __init__(self, model):
        self.unused = torch.compile(nn.ReLU(), backend="fxcast")
        self.model = model

    def step(self, x):
        return self.model(x)


def called_by_a_function(model):
    return lambda x: model(x)


def with_forward_compiled(model):
    model.forward = torch.compile(model.forward, **OPTIONS)
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, **OPTIONS),
        lambda model: torch.compile(lambda x: model(x), **OPTIONS),
        lambda model: nn.Sequential(torch.compile(model, **OPTIONS)),
        lambda model: fxcast.enable(model, **OPTIONS["options"]),
        lambda model: nn.Sequential(fxcast.enable(model, **OPTIONS["options"])),
        in_place,
        lambda model: Trainer(torch.compile(model, **OPTIONS)).step,
        lambda model: functools.partial(torch.compile(lambda x: model(x), **OPTIONS)),
        lambda model: called_by_a_function(torch.compile(model, **OPTIONS)),
        lambda model: called_by_a_function(fxcast.enable(model, **OPTIONS["options"])),
        with_forward_compiled,
    ],
)
def test_the_models_own_policy_is_the_one_diagnosed(wrap):
    model, x = wrap(net(lambda self, x: self.fc(x))), 1e6 * rows()
    result = fxcast.compare(model, x)
    assert result.dtype == torch.bfloat16 and result.first_problem is None and result.error > 1e-4
    assert dtypes(fxcast.explain(model, x), "linear") == ["bfloat16"]
    assert fxcast.calibrate(model, [x]) == fxcast.Policy(dtype="bf16")
    assert fxcast.compare(model, x, policy=fxcast.Policy()).first_problem.kind == "overflows"


def test_an_overflow_inside_a_recurrent_stack_is_found_and_pinned():
    model = net(lambda self, x: self.rnn(self.fc(x))[0], rnn=nn.RNN(16, 16, 2, nonlinearity="relu"))
    nn.init.constant_(model.rnn.bias_ih_l0, 4e4)
    nn.init.eye_(model.rnn.weight_hh_l0)
    nn.init.constant_(model.rnn.weight_ih_l1, 1e-3)
    x = rows()
    assert model(x).max() < 1e4
    kind, op, _ = fxcast.compare(model, x).first_problem
    assert (kind, op.module) == ("overflows", "rnn")
    assert [pin.module for pin in fxcast.calibrate(model, [x]).pins] == ["rnn"]


def test_integer_outputs_count_beside_floating_ones():
    def forward(self, x):
        y = self.fc(x)
        return y, (1e6 * y).long()

    assert fxcast.compare(net(forward), rows()).error > 0.9


@pytest.mark.parametrize("uses", [4, 9])
def test_a_much_used_weight_stays_in_the_cache(uses):
    def forward(self, x):
        for _ in range(uses):
            x = self.fc(self.rnn(x)[0])
        return x

    model, x = net(forward, rnn=nn.LSTM(16, 16)), rows()
    inductor(model)(x).sum().backward()
    report = fxcast.report()
    assert report.cached_weights == 3 and not report.notes


def test_a_swapped_compiler_is_noted():
    model, x = net(lambda self, x: self.fc(x)), rows(dtype=torch.complex64).conj().imag
    torch.testing.assert_close(inductor(model)(x), model(x), atol=1e-2, rtol=1e-2)
    assert any("aot_eager" in note for note in fxcast.report().notes)


def test_control_characters_in_a_name_are_shown_and_not_sent(capsys):
    name, model = "\x1b[2J\x9bhead\r\u202e", nn.Sequential()
    model.add_module(name, nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)))
    with pytest.warns(UserWarning) as caught:
        compiled(model, verbose=True, pins=[(name, "mm")])(rows())
    texts = (
        capsys.readouterr().out,
        str(fxcast.compare(model, 1e6 * rows())),
        str(caught[0].message),
    )
    for text in texts:
        assert r"\x1b[2J" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("diagnose", [fxcast.compare, lambda f, x: fxcast.calibrate(f, [x])])
def test_layers_that_only_enable_would_run_in_half_are_said_to_be_unchecked(diagnose):
    def skipped(self, x):
        for layer in (self.fc, self.fc):
            if (x := layer(x)).isnan().any():
                break
        return x

    model = net(lambda self, x: self.block(self.fc(x)), block=net(skipped))
    with pytest.warns(FxcastWarning, match="gave up on .*skipped.* not checked.*enable"):
        diagnose(model, rows())
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        diagnose(fxcast.enable(model), rows())


@pytest.mark.parametrize(
    "allocate",
    [
        torch.empty_like,
        lambda x: x.new_empty(x.shape),
        lambda x: torch.from_numpy(np.empty(tuple(x.shape), np.float32)),
    ],
)
def test_memory_that_is_not_written_yet_is_no_problem(allocate):
    def forward(self, x):
        hidden = self.fc(x)
        output = allocate(hidden)
        output[:2] = hidden[:2].tanh()
        torch._dynamo.graph_break()
        output[2:] = hidden[2:].relu()
        return output

    comparison = fxcast.compare(net(forward), rows(64))
    allocation = next(row for row in comparison.rows if "empty" in row.op)
    assert comparison.first_problem is None and allocation.peak == allocation.error == 0


@dataclasses.dataclass(slots=True)
class Stream:
    hidden: torch.Tensor
    total: torch.Tensor
    last: torch.Tensor = dataclasses.field(init=False)


@pytest.mark.parametrize("tool", [fxcast.explain, fxcast.compare, fxcast.freeze])
def test_a_state_in_slots_or_in_an_array_is_put_back(tool):
    def forward(self, x):
        output = self.fc(x + self.stream.hidden + torch.from_numpy(self.array))
        self.stream.hidden = self.stream.last = output.detach()
        self.stream.total.add_(1)
        self.array[:] = output.detach().numpy()
        return output

    model, hidden = net(forward), rows()
    model.stream, model.array = Stream(hidden, torch.zeros(())), np.zeros((4, 16), np.float32)
    tool(model, rows())
    assert model.stream.hidden is hidden and not hasattr(model.stream, "last")
    assert model.stream.total == 0 and not model.array.any()


class Ring(nn.Linear):
    __slots__ = ("history", "last")

    def forward(self, x):
        self.last = super().forward(x + self.history.mean())
        self.history[:] = self.last.detach()[0]
        return self.last


@pytest.mark.parametrize(
    "kind", [bytearray, type("Log", (bytearray,), {}), functools.partial(array.array, "f")]
)
def test_a_modules_own_slots_and_pythons_arrays_are_put_back(kind):
    model = Ring(16, 16)
    model.samples = kind(bytes(64))
    model.history = torch.zeros(16)
    model.register_forward_hook(torch.compiler.disable(lambda ring, *_: ring.samples.append(1)))
    assert 0 < fxcast.compare(model, rows()).error < 2e-3
    assert not model.history.any() and not hasattr(model, "last")
    assert model.samples == kind(bytes(64))


def assert_compares_alike(shift, **attributes):
    model = net(lambda self, x: self.fc(x))
    vars(model).update(attributes)
    model.register_forward_hook(torch.compiler.disable(lambda self, _, y: y + shift(self)))
    assert 0 < fxcast.compare(model, rows()).error < 2e-3


def tick(clock):
    clock.time += 1
    return clock.time


@pytest.mark.parametrize("base", [list, tuple, collections.deque, dict, np.ndarray, random.Random])
def test_the_attributes_of_a_subclass_are_put_back(base):
    kind = type("Ring", (base,), {"time": 0})
    ring = kind(4) if base is np.ndarray else kind()
    assert_compares_alike(lambda self: tick(self.ring), ring=ring)
    assert ring.time == 0


@pytest.mark.parametrize("base", [random.Random, np.random.RandomState])
def test_a_subclass_of_a_generator_is_put_back(base):
    generator = type("Noise", (base,), {"getstate": random.SystemRandom.getstate})(4)
    assert_compares_alike(lambda self: self.noise.random(), noise=generator)
    assert generator.random() == base(4).random()


def test_an_object_is_put_back_that_was_first_met_too_far_away():
    clock = types.SimpleNamespace(time=0)
    holder = types.SimpleNamespace(clock=clock)
    assert_compares_alike(lambda self: tick(self.clock), holder=holder, clock=clock)
    assert clock.time == 0


def test_a_dict_whose_attributes_are_its_items_is_not_asked_for_one():
    members = {"__slots__": (), "__getattr__": dict.__getitem__}
    config = type("Config", (dict,), members)(shift=1)
    assert_compares_alike(lambda self: self.config.shift, config=config)


def test_a_large_array_of_data_is_not_copied():
    model = nn.Linear(16, 16)
    model.windows = np.lib.stride_tricks.as_strided(np.zeros(2 << 20), (1 << 20, 1 << 20), (8, 8))
    model.missing = np.ma.masked
    assert 0 < fxcast.compare(model, rows()).error < 2e-3
