"""Products in code that Dynamo skips."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast import amp
from tests.enabled.helpers import enabled, in_float32, is_all_half
from tests.programs import Casts, assert_same_program, error, net, rows

skipped = torch.compiler.disable


def enable(model, args=(), **options):
    return enabled(model, **options)


def square():
    return nn.Parameter(torch.randn(16, 16) / 4)


def packed(self, x):
    return self.rnn(pack_padded_sequence(x.view(2, 2, 16), [2, 1]))[0].data


PRODUCTS = {
    "linear": lambda: net(skipped(lambda self, x: self.fc(x))),
    "keywords": lambda: net(skipped(lambda self, x: F.linear(weight=self.fc.weight, input=x))),
    "operator": lambda: net(skipped(lambda self, x: x @ self.fc.weight)),
    "transposed": lambda: net(skipped(lambda self, x: x.mm(self.fc.weight.T))),
    "slice": lambda: net(skipped(lambda self, x: torch.matmul(x, self.fc.weight[:, :8]))),
    "addmm": lambda: net(skipped(lambda self, x: torch.addmm(self.fc.bias, x, self.fc.weight))),
    "einsum": lambda: net(skipped(lambda self, x: torch.einsum("bi,oi->bo", x, self.fc.weight))),
    "convolution": lambda: net(skipped(lambda self, x: self.conv(x)), conv=nn.Conv1d(4, 4, 3)),
    "lstm": lambda: net(skipped(lambda self, x: self.rnn(x)), rnn=nn.LSTM(16, 16, 2)),
    "packed": lambda: net(skipped(packed), rnn=nn.GRU(16, 16)),
    "cell": lambda: net(skipped(lambda self, x: self.cell(x)), cell=nn.GRUCell(16, 16)),
    "sru": lambda: net(skipped(lambda self, x: self.rnn(x[:, None])), rnn=fxcast.nn.SRU(16, 16, 1)),
    "attention": lambda: net(
        skipped(lambda self, x: self.heads(x, x, x)), heads=nn.MultiheadAttention(16, 2)
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_runs_in_half_and_is_the_same_program(name):
    model, x = PRODUCTS[name](), rows(requires_grad=True)
    report = assert_same_program(model, [x], enable, tolerance=1e-2)
    assert report.graphs == 0 and report.half_flops_share == 1
    assert all(row.reason.endswith("not compiled") for row in report.rows)
    enabled(model)
    assert is_all_half(model, lambda: model(x))


@pytest.mark.parametrize("name", ["linear", "transposed", "convolution", "lstm", "attention"])
def test_tiny_gradients_are_scaled(name):
    model, x = PRODUCTS[name](), rows(requires_grad=True)

    def gradient():
        output = model(x)
        loss = (output[0] if isinstance(output, tuple) else output).square().sum() * 1e-12
        return torch.autograd.grad(loss, x)[0]

    expected = gradient()
    enabled(model)
    assert error(gradient(), expected) < 1e-2


@pytest.mark.parametrize("name", ["linear", "transposed", "lstm"])
def test_a_weight_is_cast_once_for_every_size_until_it_changes(name):
    model = PRODUCTS[name]()
    weight = model.rnn.weight_hh_l1 if name == "lstm" else model.fc.weight
    enabled(model)
    with torch.no_grad(), Casts() as casts:
        for count in (1, 4, 9):
            model(rows(count))
        assert casts.of(weight) == 1
        weight.mul_(2)
        model(rows())
    assert casts.of(weight) == 2
    assert name != "lstm" or fxcast.report().lowered_ops == {"lstm": 1}


def test_past_the_recompile_limit_it_still_runs_in_half_with_no_warning(recwarn):
    model, x = enabled(net(lambda self, x, kind: self.fc(x) * len(kind))), rows()
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in range(1, 12):
            assert is_all_half(model, lambda: model(x, "a" * length))  # noqa: B023
    assert "recompile limit" in " ".join(fxcast.report().notes)
    assert not [x for x in recwarn if x.category is fxcast.errors.FxcastWarning]


def guarded(self, x):
    with torch.autocast("cpu", enabled=False):
        guarded = self.fc(x) @ self.first
    with amp.disable_casts():
        off = x @ self.second
    return guarded + off + amp.float_function(torch.mm)(x, self.third) + x @ self.fourth


@pytest.mark.parametrize("way", ["skipped", "driver", "checkpoint"])
def test_rules_and_disabled_autocast_hold(way):
    def checkpointed(self, x):
        return checkpoint(guarded, self, x, use_reentrant=False)

    forward = skipped(checkpointed if way == "checkpoint" else guarded)
    model = net(forward, first=square(), second=square(), third=square(), fourth=square())
    type(model).drive = lambda self, x: sum([guarded(self, x) for _ in range(2)])
    run, x = (enabled(model).drive if way == "driver" else enabled(model)), rows()
    with torch.autocast("cpu", enabled=False):
        assert in_float32(model, lambda: run(x)) == {"fc.weight", "first", "second", "third"}
    run(x).sum().backward()


def two_lines(self, x):
    h = x @ self.first
    return h + x @ self.second + self.fc(x)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pins": [("", "matmul", "h = x @ self.first")]}, {"first"}),
        ({"pins": [("fc", "linear")]}, {"fc.weight"}),
        ({"float_modules": [nn.Linear]}, {"fc.weight"}),
        ({"blacklist": ["matmul"]}, {"first", "second"}),
    ],
)
def test_the_policy_holds(options, expected):
    model, x = net(skipped(two_lines), first=square(), second=square()), rows()
    enabled(model, **options)
    assert in_float32(model, lambda: model(x)) == expected


@torch.library.custom_op("fxcast_tests::item_size", mutates_args=())
def item_size(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, x.itemsize)


item_size.register_fake(lambda x, weight: torch.empty_like(x))


def test_a_custom_op_is_half_by_a_rule_and_named_without_one():
    def forward(self, x):
        return item_size(x, self.fc.weight), amp.half_function(item_size)(x, self.fc.weight)

    with torch.no_grad():
        plain, ruled = enabled(net(skipped(forward)))(rows())
        assert (plain[0, 0], ruled[0, 0], ruled.dtype) == (4, 2, torch.float32)
        enabled(net(lambda self, x: item_size(x, self.fc.weight.T)))(rows())
    assert "item_size reads a weight in float32" in " ".join(fxcast.report().notes)


def test_the_callers_autocast_decides():
    model, x = PRODUCTS["linear"](), rows()
    with torch.autocast("cpu"):
        expected = model(x)
        assert torch.equal(enabled(model)(x), expected) and expected.dtype == torch.bfloat16


def test_a_product_of_activations_stays_float32_and_is_counted():
    def forward(self, x):
        return self.fc(x), torch.cos((x * 1000) @ x.T)

    model, x = net(skipped(forward)), rows(16)
    expected = model(x)[1]
    assert torch.equal(enabled(model)(x)[1], expected)
    for report in (fxcast.report(), fxcast.explain(model, x)):
        assert report.half_flops_share == 0.5 and "only a graph" in str(report)


def test_a_bad_call_raises_torchs_own_error_and_leaves_the_model_working():
    model = enabled(PRODUCTS["linear"]())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(4, 3))
    x = rows()
    assert is_all_half(model, lambda: model(x))


class Counting(nn.Module):
    """Dynamo refuses a checkpoint whose body has a side effect."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
        self.mix, self.calls, self.is_reentrant = square(), [], is_reentrant

    def body(self, block, x):
        self.calls.append(None)
        return block(x) @ self.mix

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(Counting.body, self, block, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_with_a_side_effect_is_recomputed_as_it_ran(is_reentrant, compiler):
    plain, x = Counting(is_reentrant), rows(requires_grad=True)
    model = enabled(copy.deepcopy(plain), compiler)
    for each in (plain, model):
        (each(x).square().sum() * 1e-12).backward()
    assert len(model.calls) == len(plain.calls) == 4
    assert all(
        0 < error(got.grad, want.grad) < 1e-2
        for got, want in zip(model.parameters(), plain.parameters(), strict=True)
    )
    compiled = {row.module for row in fxcast.report().rows if row.reason == "whitelist"}
    assert compiled == {"blocks.0.0", "blocks.1.0"}


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_what_a_graph_keeps_in_float32_stays_so_when_it_is_recomputed(compiler):
    def forward(self, x):
        return checkpoint(lambda x: self.fc(x).sin(), x, use_reentrant=False)

    model, x = net(forward), rows()
    expected = torch.autograd.grad(model(x).sum(), model.fc.weight)[0]
    enabled(model, compiler, float_modules="fc")
    assert error(torch.autograd.grad(model(x).sum(), model.fc.weight)[0], expected) < 1e-6
    assert {row.graph for row in fxcast.report().rows} == {0} and fxcast.report().graphs == 1


def test_calibration_sees_an_overflow_in_uncompiled_code():
    model, x = enabled(PRODUCTS["linear"]()), rows() * 1e6
    assert not model(x).isfinite().all()
    assert fxcast.compare(model, x).first_problem.op.module == "fc"
    assert enabled(model, policy=fxcast.calibrate(model, [x]))(x).isfinite().all()
