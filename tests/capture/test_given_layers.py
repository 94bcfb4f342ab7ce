"""Rules, diagnoses and the report tell apart the layers that are passed to one function."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.policy import Pin
from tests.programs import compiled, dtypes, net, rows

WAYS = {
    "layer": (lambda block: block[0], lambda layer, x: layer(x)),
    "block": (lambda block: block, lambda block, x: block(x)),
    "list": (lambda block: [{"a": block[0]}], lambda layers, x: layers[0]["a"](x)),
    "object": (lambda block: SimpleNamespace(a=block[0]), lambda holder, x: holder.a(x)),
    "method": (lambda block: block[0].forward, lambda method, x: method(x)),
    "partial": (functools.partial, lambda function, x: function(x)),
    "weight": (lambda block: block[0].weight, lambda weight, x: F.linear(x, weight)),
}


def after_a_break(x, given, use):
    torch._dynamo.graph_break()
    return use(given, x)


def actor_and_critic(way="layer", **others):
    hand_over, use = WAYS[way]

    def forward(self, x):
        actor = after_a_break(x, hand_over(self.actor), use)
        return actor, after_a_break(x, hand_over(self.critic), use)

    blocks = {name: nn.Sequential(nn.Linear(16, 16)) for name in ("actor", "critic")}
    return net(forward, **blocks, **others)


def are_exact(wrap, model, **options):
    x = rows()
    expected = model(x)
    return list(map(torch.equal, wrap(model, **{"compiler": "eager", **options})(x), expected))


@pytest.mark.parametrize("wrap", [compiled, fxcast.enable])
@pytest.mark.parametrize("way", WAYS)
def test_a_rule_holds_for_the_second_layer_alone(wrap, way):
    assert are_exact(wrap, actor_and_critic(way), float_modules="critic") == [False, True]


@pytest.mark.parametrize(
    "options", [{"float_modules": "actor"}, {"pins": [Pin("actor.0", "linear")]}]
)
def test_a_rule_or_pin_holds_for_the_first_layer_alone(options):
    assert are_exact(compiled, actor_and_critic(), **options) == [True, False]


@pytest.mark.parametrize("wrap", [compiled, fxcast.enable])
def test_a_rule_holds_for_new_parameters_and_in_a_copy(wrap):
    model, x = actor_and_critic(), rows()
    expected, options = model(x), {"compiler": "eager", "float_modules": "actor"}
    wrapped = wrap(model, **options)
    wrapped(x)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert list(map(torch.equal, wrapped(x), expected)) == [True, False]
    assert are_exact(wrap, copy.deepcopy(model), **options) == [True, False]


def test_a_guarded_parameter_can_be_swapped():
    model, other = actor_and_critic(), nn.Parameter(torch.eye(16))
    with torch.no_grad():
        compiled(model, float_modules="critic")(rows())
    fxcast.clear_cache()
    torch.utils.swap_tensors(model.critic[0].weight, other)
    assert are_exact(compiled, model, float_modules="critic") == [False, True]


def test_a_rule_holds_in_the_graphs_that_ddp_splits(process_group):
    def replicated(model, **options):
        return nn.parallel.DistributedDataParallel(compiled(model, **options), bucket_cap_mb=1)

    model = actor_and_critic("block")
    for block in (model.actor, model.critic):
        block.extend([nn.Linear(16, 600), nn.Linear(600, 600), nn.Linear(600, 600)])
    assert are_exact(replicated, model, float_modules="critic") == [False, True]
    assert fxcast.report().graphs > 2


def twelve_layers():
    def forward(self, x):
        return run_each(x, *self.layers)

    @torch.compiler.disable(recursive=False)
    def run_each(x, *layers):
        return [after_a_break(x, layer, WAYS["layer"][1]) for layer in layers]

    return net(forward, layers=nn.ModuleList(nn.Linear(16, 16) for _ in range(12)))


def test_layers_whose_pins_do_the_same_share_a_graph():
    pins = [Pin(f"layers.{i}", "linear") for i in range(1, 11)]
    assert are_exact(compiled, twelve_layers(), pins=pins) == [False, *[True] * 10, False]
    assert dtypes(fxcast.report(), "linear") == ["float16", "float32"]


def test_calibration_sees_more_layers_than_dynamo_would_compile():
    model = twelve_layers()
    with torch.no_grad():
        model.layers[11].weight.mul_(1e6)
    with torch._dynamo.config.patch(accumulated_recompile_limit=4):
        assert [pin.module for pin in fxcast.calibrate(model, [rows()]).pins] == ["layers.11"]


def test_calibration_pins_the_layer_that_overflows():
    model, x = actor_and_critic(), rows()
    with torch.no_grad():
        model.critic[0].weight.mul_(1e6)
    policy = fxcast.calibrate(model, [x])
    assert [pin.module for pin in policy.pins] == ["critic.0"]
    assert are_exact(compiled, model, policy=policy) == [False, True]


def test_the_report_says_that_a_layer_in_no_graph_may_share_one():
    model = actor_and_critic()
    compiled(model)(rows())
    [note] = fxcast.report().notes
    assert "critic.0" in note and "in the same graph" in note
    explained = fxcast.explain(model, rows()).rows
    assert [x.module for x in explained if x.dtype == "float16"] == ["actor.0", "critic.0"]


def test_but_not_if_it_has_another_shape():
    model = net(
        lambda self, x: after_a_break(x, self.wide, WAYS["layer"][1]), wide=nn.Linear(16, 8)
    )
    compiled(model)(rows())
    [note] = fxcast.report().notes
    assert "fc" in note and "in the same graph" not in note
