"""One way in after another: a float rule is kept, or its loss is announced."""

import functools
import io
import math
import pickle

import pytest
import torch
from torch import nn

import fxcast
from fxcast import amp
from fxcast.errors import FxcastWarning
from tests.enabled.helpers import enabled
from tests.programs import compiled, error, rows, traced

pytestmark = pytest.mark.filterwarnings("error::fxcast.errors.FxcastWarning")
SAFE = {"float_modules": "head"}


class Overflowing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.head = nn.Linear(16, 16), nn.Linear(16, 16)
        for layer in self.children():
            layer.weight.data *= 1000

    def forward(self, x):
        return self.head(self.fc(x).relu())


class Generating(nn.Sequential):
    def generate(self, x):
        for layer in self:
            x = layer(x)
        return x


def assert_only_the_head_is_float32(model):
    x = rows()
    with torch.no_grad():
        assert 1e-5 < error(model(x), Overflowing()(x)) < 2e-3


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def program(**fields):
    return fxcast.export(Overflowing(), rows(), **SAFE, **fields)


PLANNED = {
    "transform": lambda: traced(Overflowing(), **SAFE),
    "pickle": lambda: pickle.loads(pickle.dumps(traced(Overflowing(), **SAFE))),
    "archive": lambda: reloaded(program(kernels=False)).module(),
}
AGAIN = {
    "compiled": compiled,
    "in a compiled model": lambda module: compiled(nn.Sequential(module)),
    "in an enabled model": lambda module: enabled(nn.Sequential(module)),
    "transformed": fxcast.transform,
    "in an exported model": lambda module: fxcast.export(nn.Sequential(module), rows()).module(),
    "in uncompiled code": lambda module: enabled(Generating(module)).generate,
}


def test_the_head_overflows_without_its_rule():
    assert compiled(Overflowing())(rows()).isinf().any()


@pytest.mark.parametrize("again", AGAIN)
@pytest.mark.parametrize("planned", PLANNED)
def test_a_second_plan_keeps_what_the_first_left_in_float32(planned, again):
    assert_only_the_head_is_float32(AGAIN[again](PLANNED[planned]()))


def test_an_enabled_model_leaves_the_operands_of_our_own_ops_alone():
    half = torch.export.export(PLANNED["transform"](), (rows(),)).module()
    assert "fxcast.linear" in half.code
    assert_only_the_head_is_float32(enabled(nn.Sequential(half)))


def test_an_enabled_model_does_not_round_the_state_of_an_exported_cell():
    half = fxcast.export(nn.GRUCell(16, 16), x := rows()).module()
    assert torch.equal(enabled(nn.Sequential(half))(x), half(x))


def test_enable_says_that_it_leaves_a_planned_module_alone():
    with pytest.warns(FxcastWarning, match="has its casts already"):
        model = enabled(PLANNED["transform"]())
    assert_only_the_head_is_float32(model)


@pytest.mark.parametrize(
    "enable", [enabled, lambda model: amp.initialize(model, patch_torch_functions=False)]
)
def test_a_compiled_model_brings_its_policy_to_enable(enable):
    assert_only_the_head_is_float32(enable(compiled(Overflowing(), **SAFE)))


def test_the_layers_of_an_enabled_model_follow_the_policy_of_transform():
    assert_only_the_head_is_float32(traced(enabled(Overflowing()), **SAFE))


def test_a_policy_that_cannot_reach_an_enabled_model_warns_and_is_not_the_one_compared():
    model = compiled(enabled(Overflowing()), **SAFE)
    with pytest.warns(FxcastWarning, match="does not reach it"):
        assert model(rows()).isinf().any()
    assert fxcast.compare(model, rows()).error == math.inf


def test_a_policy_that_an_enabled_model_has_too_does_not_warn():
    inheriting = enabled(compiled(Overflowing(), **SAFE), weight_cache="off")
    assert_only_the_head_is_float32(inheriting)
    richer = enabled(Overflowing(), weight_cache="off", **SAFE)
    assert_only_the_head_is_float32(compiled(richer, weight_cache="off"))


@pytest.mark.parametrize("take", [fxcast.compare, fxcast.freeze, fxcast.export])
def test_the_policy_of_an_enabled_part_is_not_dropped_in_silence(take):
    model = enabled(Overflowing())
    enabled(model.head, float_modules="*")
    assert_only_the_head_is_float32(model)
    assert fxcast.explain(model, rows()).half_flops_share == 0.5
    with pytest.warns(FxcastWarning, match="different policies"):
        take(model, rows())


@pytest.mark.parametrize(
    "way_in",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: torch.no_grad()(model.forward),
    ],
)
def test_an_enabled_model_is_compared_under_its_own_policy_though_it_is_compiled(way_in):
    model = enabled(Overflowing(), dtype="bfloat16")
    assert fxcast.compare(compiled(way_in(model)), rows()).dtype == torch.bfloat16


class Timed:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, x):
        return self.__wrapped__(x)


@pytest.mark.parametrize("decorator", [torch.no_grad(), Timed], ids=["function", "object"])
def test_a_compiled_function_is_compared_under_its_policy_though_it_is_decorated(decorator):
    decorated = decorator(compiled(Overflowing().forward, dtype="bfloat16"))
    comparison = fxcast.compare(decorated, rows())
    assert comparison.dtype == torch.bfloat16
    assert 1e-3 < comparison.error < 2e-2


def test_an_enabled_method_may_have_a_decorator_that_is_an_object():
    assert fxcast.explain(Timed(enabled(Overflowing()).forward), rows()).half_flops_share == 1
    safe = Timed(enabled(Overflowing(), dtype="bfloat16", **SAFE).forward)
    assert fxcast.explain(safe, rows()).half_flops_share == 0.5
    assert fxcast.compare(safe, rows()).dtype == torch.bfloat16


@pytest.mark.parametrize("order", [list, reversed])
def test_amp_keeps_the_rule_for_a_part_that_is_listed_beside_its_model(order):
    model = enabled(Overflowing(), **SAFE)
    amp.initialize(list(order([model.head, model])), cast_model_type=torch.float16)
    assert_only_the_head_is_float32(model)


def test_amp_keeps_the_rule_for_a_part_that_is_given_alone():
    model = enabled(Overflowing(), **SAFE)
    amp.initialize(model.head, cast_model_type=torch.float16)
    assert_only_the_head_is_float32(model)
    with pytest.raises(ValueError, match="would take 'head' out of an enabled model"):
        amp.initialize([model.head, model.fc], cast_model_type=torch.bfloat16)
    assert_only_the_head_is_float32(model)


@pytest.mark.parametrize("cast", [None, torch.float16])
def test_amp_keeps_the_rules_of_an_enabled_model_that_is_compiled(cast):
    model = enabled(Overflowing(), **SAFE)
    amp.initialize([compiled(model), compiled(model.head)], cast_model_type=cast)
    assert_only_the_head_is_float32(model)


@pytest.mark.parametrize("cast", [None, torch.bfloat16])
@pytest.mark.parametrize("arrange", [list, reversed, nn.ModuleList])
@pytest.mark.parametrize("is_other_enabled", [False, True])
def test_amp_leaves_a_shared_part_with_the_model_that_has_it(is_other_enabled, arrange, cast):
    model = Overflowing()
    other = nn.Sequential(model.head)
    models = arrange([enabled(other) if is_other_enabled else other, enabled(model, **SAFE)][::-1])
    amp.initialize(list(models) if arrange is reversed else models, cast_model_type=cast)
    assert 1e-5 < error(model(x := rows()), Overflowing()(x)) < (2e-2 if cast else 2e-3)
    assert error(other(x), Overflowing().head(x)) < 1e-6


def test_amp_enables_a_module_that_was_added_to_an_enabled_model():
    model = enabled(nn.Sequential(nn.Linear(16, 16)), dtype="bfloat16").append(nn.Linear(16, 16))
    expected = model[1](x := rows())
    amp.initialize(model)
    assert 1e-3 < error(model[1](x), expected) < 2e-2


@pytest.mark.parametrize("is_listed", [False, True])
def test_amp_keeps_the_rules_of_a_part_that_was_enabled_first(is_listed):
    model = Overflowing()
    enabled(model.head, float_modules="*")
    amp.initialize([model, *[model.head] * is_listed])
    assert_only_the_head_is_float32(model)


def test_amp_gives_its_dtype_to_a_part_that_is_enabled_on_its_own():
    model = enabled(Overflowing(), dtype="bfloat16")
    enabled(model.head, dtype="float16")
    amp.initialize([model, model.head], cast_model_type=torch.bfloat16)
    assert 1e-3 < error(model(rows()), Overflowing()(rows())) < 2e-2


def test_amp_gives_a_part_another_dtype_if_no_rule_is_lost():
    model = enabled(Overflowing())
    amp.initialize(model.head, cast_model_type=torch.bfloat16)
    assert 1e-3 < error(model(rows()), Overflowing()(rows())) < 2e-2


def test_disabling_a_part_names_the_rule_that_would_keep_it_float32():
    with pytest.warns(FxcastWarning, match="float_modules='head'"):
        fxcast.disable(enabled(Overflowing()).head)


def test_freeze_warns_of_a_rule_that_saves_no_weight():
    with pytest.warns(FxcastWarning, match="'haed' matches nothing"):
        model = fxcast.freeze(Overflowing(), rows(), float_modules="haed")
    with pytest.warns(FxcastWarning, match="already frozen"):
        fxcast.freeze(model, rows(), **SAFE)


def test_a_frozen_model_is_diagnosed_under_the_policy_that_it_runs_with():
    policy = fxcast.Policy("bfloat16", **SAFE)
    model = fxcast.freeze(Overflowing(), rows(), policy=policy)
    assert fxcast.calibrate(model, [rows()]) == policy


def test_a_frozen_part_that_does_not_run_gives_no_dtype():
    model = Overflowing()
    model.teacher = fxcast.freeze(nn.Linear(16, 16), rows(), dtype="bfloat16")
    assert compiled(model)(rows()).isinf().any()
    assert fxcast.compare(model, rows()).error == math.inf


def test_a_frozen_model_refuses_a_policy_with_another_dtype():
    model = fxcast.freeze(Overflowing(), rows(), dtype="bfloat16")
    with pytest.raises(ValueError, match="already frozen in bfloat16"):
        fxcast.freeze(model, rows(), policy=fxcast.Policy("float16"))
