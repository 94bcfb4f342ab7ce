import pytest
import torch
from torch import nn

import fxcast
from fxcast.policy import Pin
from tests.programs import EVERY_TRACER, compiled, dtypes, net, report_of, rows


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(16, 16), nn.Linear(16, 16), breaks

    def forward(self, x):
        x = self.up(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(x).softmax(-1)


class Special(Block):
    pass


def stack(*blocks):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.fc(x)

    return net(forward, blocks=nn.ModuleList(blocks))


def in_float32(wrap, model, **fields):
    wrapped = wrap(model, (rows(),), **fields)
    wrapped(rows())
    linears = [row for row in report_of(wrapped).rows if row.op == "linear"]
    return [row.module for row in linears if row.dtype == "float32"]


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"float_modules": ["fc"]}, ["fc"]),
        ({"float_modules": ["blocks.0"]}, ["blocks.0.up", "blocks.0.down"]),
        ({"float_modules": ["*.down"]}, ["blocks.0.down", "blocks.1.down"]),
        ({"float_modules": [Special]}, ["blocks.1.up", "blocks.1.down"]),
        ({"float_modules": ["*.1.up"], "half_modules": [Block]}, ["blocks.1.up"]),
        ({"pins": [Pin("blocks.1.up", "linear")]}, ["blocks.1.up"]),
    ],
)
def test_module_rules(wrap, fields, expected):
    assert in_float32(wrap, stack(Block(), Special()), **fields) == expected


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_half_module_overrides_the_blacklist(wrap):
    wrapped = wrap(stack(Block(), Block()), (rows(),), half_modules=["blocks.1"])
    assert wrapped(rows()).dtype == torch.float32
    assert dtypes(report_of(wrapped), "softmax") == ["float32", "float16"]


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_class_rule_matches_the_model_itself(wrap):
    assert in_float32(wrap, Special(), float_modules=[Block]) == ["up", "down"]


def test_float32_wins_where_one_graph_serves_several_modules():
    model = stack(Block(breaks=True), Block(breaks=True))
    assert in_float32(compiled, model, float_modules=["blocks.1.down"]) == ["blocks.0.down"]


@pytest.mark.parametrize("kind", [torch.clone, nn.Parameter])
def test_an_enabled_model_owns_a_layer_that_runs_on_its_buffers(kind):
    layer = nn.Linear(16, 16, bias=False)
    model = net(lambda self, x: torch.func.functional_call(layer, {"weight": self.target}, x))
    model.register_buffer("target", kind(torch.randn(16, 16)))
    fxcast.enable(model, compiler="eager")(rows())
    assert dtypes(fxcast.report(), "linear") == ["float16"]


def test_class_rule_holds_inside_a_child_that_breaks():
    model = stack(nn.Sequential(Block(breaks=True)))
    assert len(in_float32(compiled, model, float_modules=[nn.Sequential])) == 2


def test_rule_matches_any_name_of_a_tied_module():
    model = stack(Block())
    model.alias = model.blocks[0].up
    assert in_float32(compiled, model, float_modules=["alias"]) == ["blocks.0.up"]


def test_rule_matches_a_module_whose_forward_is_called_directly():
    model = net(lambda self, x: self.fc(self.other.forward(x)), other=nn.Linear(16, 16))
    assert in_float32(compiled, model, float_modules=["other"]) == ["other"]


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize("view", [lambda w: w.T, lambda w: w[:8].t(), lambda w: w.float().T])
def test_rule_covers_a_product_with_a_view_of_the_modules_weight(wrap, view):
    model = net(lambda self, x: x @ view(self.fc.weight))
    x = 1e6 * rows()
    assert torch.equal(wrap(model, (x,), float_modules="fc")(x), model(x))


def test_an_empty_rule_is_reported_and_cancels_no_other():
    with pytest.warns(UserWarning, match=r"'' matches nothing.*'\*' for the whole model"):
        assert in_float32(compiled, stack(Block()), float_modules=["", "fc"]) == ["fc"]


@pytest.mark.parametrize(
    "options",
    [
        {"float_modules": "head"},
        {"policy": fxcast.Policy(pins=[("head.up", "linear"), ("head.down", "linear")])},
    ],
)
@pytest.mark.filterwarnings("ignore:The rule")
def test_another_models_graph_does_not_serve_a_module_under_a_rule(options):
    def forward(self, x):
        return self.body(x) if hasattr(self, "body") else self.head(x)

    x, last = 1e6 * rows(), net(forward, head=Block(breaks=True))
    compiled(net(forward, body=Block(breaks=True), head=nn.ReLU()), **options)(x)
    assert torch.equal(compiled(last, **options)(x), last(x))


def test_nor_does_it_bring_a_half_rule_to_a_module_outside_it():
    def forward(self, x):
        return self.head(self.body(x) if hasattr(self, "body") else x)

    compiled(net(forward, head=Block(breaks=True)), half_modules="head")(rows())
    both = net(forward, head=Block(breaks=True), body=Block(breaks=True))
    compiled(both, half_modules="head")(rows())
    assert dtypes(fxcast.report(), "softmax") == ["float16", "float32"]


def test_models_of_any_depth_share_the_graphs_of_their_blocks():
    for depth in (1, 2, 3):
        blocks = (Block(breaks=True) for _ in range(depth))
        compiled(nn.Sequential(*blocks), float_modules="*.up")(rows())
        assert fxcast.report().graphs == (2 if depth == 1 else 3)  # An input now has a gradient.


@pytest.mark.parametrize("wrap", [compiled, fxcast.enable])
@pytest.mark.parametrize("name", ["self_attn", "", "layers.0.self_attn", "layers.0"])
def test_a_pin_on_attention_holds_on_torchs_fast_path(wrap, name):
    """The first release pinned it in the layer."""
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1) if "layers" in name else layer, torch.randn(2, 3, 16)
    wrapped = wrap(model.eval(), compiler="eager", pins=[(name, "scaled_dot_product_attention")])
    with torch.no_grad():
        wrapped(x)
    assert dtypes(fxcast.report(), "scaled_dot_product_attention") == ["float32"]


def test_rule_matches_under_model_compile():
    model = stack(Block())
    model.compile(backend="fxcast", options={"compiler": "eager", "float_modules": ["*.up"]})
    assert in_float32(lambda model, _: model, model) == ["blocks.0.up"]


def test_rule_that_matches_nothing_is_reported():
    compiled(stack(Block()), float_modules=["blocks.7", nn.Conv2d, "fc"])(rows())
    assert fxcast.report().notes == [
        "The rule 'blocks.7' matches nothing.",
        "The rule 'Conv2d' matches nothing.",
    ]


def test_class_rule_covers_only_its_own_module_in_a_compiled_function():
    first, second = Special(), Block()
    compiled(lambda x: second(first(x)), float_modules=[Special])(rows())
    assert dtypes(fxcast.report(), "linear") == ["float32", "float32", "float16", "float16"]
