"""The report speaks of the model, and not only of the graphs that reached the backend."""

import inspect
import re
import warnings

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.programs import compiled, error, net, rows


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16))

    def forward(self, x):
        return x @ self.weight


class Breaking(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 16)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.fc(x)


def partly_skipped():
    @torch.compiler.disable
    def skipped(self, x):
        for _ in range(2):
            x = self.hidden(x)
        return self.own(x) + self.table(x.argmax(-1))

    members = {"hidden": nn.Linear(16, 16), "own": Projection(), "table": nn.Embedding(16, 16)}
    return net(lambda self, x: skipped(self, self.fc(x)), **members)


def test_layers_in_no_graph_are_named():
    compiled(partly_skipped())(rows())
    report = fxcast.report()
    assert "if they run: hidden, own. fxcast.enable(model)" in report.notes[0]
    assert "2 of 3 layers" in str(report) and report.half_flops_share == 1


def test_a_head_that_is_tied_to_a_compiled_embedding_is_named():
    head = torch.compiler.disable(lambda self, x: self.fc(x))
    model = net(lambda self, x: head(self, self.table(x) + 1), table=nn.Embedding(16, 16))
    model.fc.weight = model.table.weight
    compiled(model)(torch.arange(4))
    assert "if they run: fc." in fxcast.report().notes[0]


def test_layers_that_share_a_graph_or_lend_their_weights_are_not_named():
    def forward(self, x):
        x = self.second(self.first(self.fc(x)))
        return self.heads(x, x, x)

    model = net(forward, first=Breaking(), second=Breaking(), heads=nn.MultiheadAttention(16, 2))
    compiled(model)(rows())
    assert fxcast.report().notes == []


def test_explain_counts_each_product_as_often_as_it_ran():
    report = fxcast.explain(partly_skipped(), rows())
    assert report.half_flops_share == 1 / 4 and report.graphs == 1
    assert {row.module for row in report.rows if row.reason == "not compiled"} == {"hidden", "own"}
    assert re.search(r"run in half +25.0%", str(report))


def test_explain_follows_a_graph_through_calls_of_other_sizes():
    def forward(self, x):
        for count in (2, 3, 5):
            torch._dynamo.graph_break()
            self.inner(x[:count])
        return self.fc(x)

    model = net(forward, inner=net(lambda self, x: self.fc(x)))
    assert fxcast.explain(model, rows(10)).half_flops_share == 0.5


def test_explain_of_an_enabled_model_has_its_policy_and_its_uncompiled_layers():
    model = fxcast.enable(partly_skipped(), float_modules="own", dtype="bf16")
    report = fxcast.explain(model, rows())
    assert fxcast.explain(lambda x: model(x), rows()).rows == report.rows
    assert report.half_flops_share == 3 / 4 and fxcast.report().rows == []
    assert {row.dtype for row in report.rows if row.planned_half} == {"bfloat16"}


def test_the_recompile_limit_warns_once_and_is_reported():
    run = compiled(net(lambda self, x, kind: self.fc(x) * len(kind)))
    with pytest.warns(FxcastWarning, match="recompile limit of 8.*fxcast.enable") as caught:
        for length in range(1, 12):
            run(rows(), "a" * length)
    assert [x.filename for x in caught if x.category is FxcastWarning] == [__file__]
    assert "test_coverage.py" in fxcast.report().notes[0]


@pytest.mark.skipif(
    "recompile_limit" not in inspect.signature(torch.compile).parameters, reason="an older torch"
)
def test_the_warning_names_a_limit_that_was_given_to_compile():
    model = net(lambda self, x, kind: self.fc(x) * len(kind))
    run = torch.compile(model, backend="fxcast", options={"compiler": "eager"}, recompile_limit=2)
    with pytest.warns(FxcastWarning, match="limit of 2.*torch.compile's recompile_limit"):
        for length in range(1, 5):
            run(rows(), "a" * length)


def test_the_warning_names_the_limit_that_was_reached():
    run = compiled(net(lambda self, x, kind: self.fc(x) * len(kind)))
    with (
        torch._dynamo.config.patch(accumulated_recompile_limit=2),
        pytest.warns(FxcastWarning, match=r"limit of 2.*config\.accumulated_recompile_limit"),
    ):
        for length in range(1, 5):
            run(rows(), "a" * length)


def looping(self, x):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = self.fc(x)
    return x


def test_a_break_in_a_loop_is_reported_with_no_graph_at_all_even_after_explain():
    model, line = net(looping), looping.__code__.co_firstlineno + 2
    assert "graph break in a loop" in " ".join(fxcast.explain(model, rows()).notes)
    with pytest.warns(FxcastWarning, match=f"looping.*in a loop at line {line} .*TORCH_LOGS"):
        compiled(model)(rows())
    text = " ".join(str(fxcast.report()).split())
    assert "usual causes" in text and "gave up on looping" in text
    torch.compiler.reset()
    assert "gave up on" not in str(fxcast.report())


def branching(self, x):
    for _ in range(2):
        x = self.inner(x if x.sum() > 0 else -x)
    return x


def test_each_frame_that_an_enabled_model_gives_up_has_its_own_reason_and_line():
    fxcast.enable(net(branching, inner=net(looping)), compiler="eager")(rows())
    for function, is_branch in ((branching, True), (looping, False)):
        place = f"{function.__name__} ({__file__}:{function.__code__.co_firstlineno})"
        [note] = (x for x in fxcast.report().notes if place in x)
        assert ("Data-dependent" in note) == is_branch


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


def test_the_products_of_an_autograd_function_count_as_float32():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return Product.apply(x, self.wide.weight)

    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(20))
    compiled(net(forward, layers=layers, wide=nn.Linear(16, 16 * 60)))(rows())
    assert fxcast.report().half_flops_share == 20 / (20 + 60)
    assert "autograd_function_apply" in str(fxcast.report())


def test_a_frame_that_holds_no_tensor_is_not_reported():
    def count(names):
        for name in names:
            torch._dynamo.graph_break(msg=name + torch.__name__)

    compiled(net(lambda self, x: (count(["a"]), self.fc(x))))(rows())
    assert fxcast.report().notes == []


def test_another_backends_frames_are_not_reported():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        torch.compile(net(looping), backend="eager")(rows())
    assert len(fxcast.report().notes) == 1


def test_a_recompiled_layer_counts_once_and_two_models_twice():
    for models in (1, 2):
        run = compiled(net(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(16, 16)).eval())
        for mode in (torch.enable_grad, torch.no_grad):
            with mode():
                run(rows(3) if models == 1 else rows(3)[None])
        report = fxcast.report()
        assert report.lowered_ops == {"lstm": models} and report.graphs == 2 * models
        assert sum(row.op == "lstm" for row in report.rows) == 2 * models


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_normalization, self.up_projection = nn.LayerNorm(16), nn.Linear(16, 16)
        self.down_projection = nn.Linear(16, 16)

    def forward(self, x):
        h = self.up_projection(self.input_normalization(x)) * torch.arange(16)
        h = nn.functional.scaled_dot_product_attention(h, h, h)
        return x + self.down_projection(h)


@pytest.mark.parametrize("columns", [80, 120])
def test_a_deep_model_leads_with_exceptions_folds_blocks_and_breaks_no_word(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    model = nn.Sequential()
    model.add_module("decoder_layers", nn.Sequential(*(Block() for _ in range(12))))
    policy = fxcast.Policy(float_modules="*.7.down_projection")
    text = str(fxcast.explain(model, rows(), policy=policy))
    table = text.split("\n\n")[1].splitlines()[2:]
    assert "float32" in table[0] and "layer_norm" not in text and "arange" not in text
    assert len(text.splitlines()) < 32 and max(map(len, text.splitlines())) <= columns
    words = {word for line in table for word in re.findall(r"\w+", line.split("  ")[0])}
    assert words == {"decoder_layers", "7", "up_projection", "down_projection"}
    assert "scaled_dot_product_attention" in text


@pytest.mark.parametrize(
    ("op", "forward"),
    [
        ("inner", lambda self, x: torch.inner(x, self.fc.weight)),
        ("tensordot", lambda self, x: torch.tensordot(x, self.fc.weight, 1)),
    ],
)
def test_a_rare_product_is_named_and_the_advice_works(op, forward):
    model, x = net(forward), rows()
    compiled(model)(x)
    assert f"{op} reads a weight in float32" in " ".join(fxcast.report().notes)
    torch.compiler.reset()
    assert 1e-5 < error(compiled(model, whitelist=op)(x), model(x)) < 2e-3
    assert "reads a weight" not in " ".join(fxcast.report().notes)
