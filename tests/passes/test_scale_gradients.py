"""float16 gradients against float32's, whatever the size of the loss."""

import copy
import io
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast import amp
from fxcast.errors import FxcastWarning
from fxcast.kernels.cpu import native
from fxcast.runtime import scales
from tests.marks import slow
from tests.passes.gradients import (
    PROGRAMS,
    SIZES,
    gradients,
    layers,
    other,
    recurrent,
    worst_error,
    written,
)
from tests.programs import compiled, error, exported, functionalized, inductor, net, rows, traced


def stock_kernels(model, args=(), **options):
    """Every product and every sum of its backward is torch's own, in half."""
    return compiled(model, kernels=False, **options)


@pytest.mark.parametrize(
    "wrap", [compiled, stock_kernels, traced, slow(functionalized), slow(exported)]
)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_size_of_the_loss_does_not_matter(name, wrap):
    assert worst_error(PROGRAMS[name](), [rows()], wrap) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *((name, False) for name in ("attention", "convolutions", "tied")),
        *((name, True) for name in ("growing", "residual", "lstm")),
    ],
)
def test_nor_does_it_under_inductor(name, kernels, monkeypatch):
    # Or Inductor would be given convolutions and attention in float32.
    monkeypatch.setattr("fxcast.passes.plan.lacks_kernel", lambda *args: False)
    assert worst_error(PROGRAMS[name](), [rows()], inductor, kernels=kernels) < 1e-2


@pytest.mark.parametrize("name", ["growing", "residual", "tied", "split heads"])
def test_a_device_with_half_products_scales_each_linear_layer(name, monkeypatch):
    monkeypatch.setattr(native, "has_half_arithmetic", lambda dtype: False)
    monkeypatch.setattr("fxcast.runtime.scales.is_emulated", lambda *args: False)
    with mock.patch.object(scales, "product", wraps=scales.product) as product:
        assert worst_error(PROGRAMS[name](), [rows()], compiled) < 1e-2
    assert {x.dtype for call in product.call_args_list for x in call.args} == {torch.float16}


@pytest.mark.parametrize("name", ["residual", "convolutions", "attention", "lstm"])
def test_without_the_scale_small_gradients_are_lost(name):
    options = {"sizes": [1e-15], "scale_gradients": False}
    assert worst_error(PROGRAMS[name](), [rows()], compiled, **options) == 1


@pytest.mark.parametrize("name", ["residual", "convolutions", "attention", "lstm"])
def test_forward_is_the_same_with_and_without_the_scale(name):
    model, x = PROGRAMS[name](), rows()
    assert torch.equal(compiled(model)(x), compiled(model, scale_gradients=False)(x))


def checkpointed(self, x):
    return self.fc(checkpoint(self.inner, self.fc(x), use_reentrant=False))


def broken(self, x):
    hidden = self.fc(x)
    torch._dynamo.graph_break()
    return self.inner(hidden)


def branching(self, x):
    return torch.cond(x.sum() > -1e9, self.inner, self.fc, [self.fc(x)])


@pytest.mark.parametrize("wrap", [compiled, functionalized])
@pytest.mark.parametrize("forward", [checkpointed, broken, branching, written])
def test_subgraphs_breaks_and_writes(forward, wrap):
    model = net(forward, inner=layers(2), rnn=nn.GRU(16, 16))
    assert worst_error(model, [rows()], wrap) < 1e-2


@pytest.mark.parametrize("wrap", [compiled, functionalized, traced])
def test_an_sru(wrap):
    model = net(recurrent, rnn=fxcast.nn.SRU(16, 16, 2), **other())
    assert worst_error(model, [rows()], wrap) < 1e-2


def test_ops_that_the_user_puts_in_half():
    def forward(self, x):
        return self.fc((self.norm(self.fc(x)) * self.fc.bias).exp().softmax(-1)).mean(0)

    model = net(forward, norm=nn.LayerNorm(16))
    assert worst_error(model, [rows()], compiled, half_modules="*") < 1e-2


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_transformed_module_can_be_stored_and_compiled(compiler):
    model, x, file = PROGRAMS["convolutions"](), rows(), io.BytesIO()
    torch.save(traced(model), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = gradients(model, model, [x])
    actual = gradients(torch.compile(loaded, backend=compiler, fullgraph=True), loaded, [x], 1e-15)
    assert max(error(actual[key], expected[key]) for key in expected) < 1e-2


@pytest.mark.parametrize("fields", [{}, {"kernels": False}])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_transformed_module_gives_the_same_result_with_no_gradient(name, fields):
    module, x = traced(PROGRAMS[name](), **fields), rows()
    expected = tree_leaves(module(x))
    with torch.no_grad():
        assert all(
            error(*pair) < 1e-3 for pair in zip(tree_leaves(module(x)), expected, strict=True)
        )


def test_a_transformed_module_that_is_made_half_stays_half():
    module = traced(PROGRAMS["residual"]()).half()
    result = module(rows().half())
    result.sum().backward()
    assert result.dtype == module.fc.weight.grad.dtype == torch.float16


MANY = 300_000
SUMS = {
    "convolution": (lambda self, x: self.conv(x.t()[None]), 200.0),
    "linear": (lambda self, x: self.narrow(x), 200.0),
    "batched product": (lambda self, x: x.view(4, -1, 2) @ self.narrow.weight[None], 200.0),
    "broadcast": (lambda self, x: self.narrow(self.narrow(x) + self.narrow(x[:1])), 1.0),
    "expanded": (lambda self, x: self.narrow(self.narrow(x[:1]).expand(MANY, 2)), 1.0),
    "repeated": (lambda self, x: self.narrow(self.narrow(x[:1]).repeat(MANY, 1)), 1.0),
    "prelu": (lambda self, x: self.prelu(-x), 200.0),
    "attention": (
        lambda self, x: F.scaled_dot_product_attention(x[None], x[None, :2], self.conv.weight.T),
        1.0,
    ),
}


@pytest.mark.filterwarnings("ignore:The use of `x.T`")
@pytest.mark.parametrize("wrap", [compiled, stock_kernels])
@pytest.mark.parametrize("name", SUMS)
def test_a_sum_over_many_rows_of_one_sign_does_not_overflow(name, wrap):
    forward, size = SUMS[name]
    model = net(forward, conv=nn.Conv1d(2, 2, 1), narrow=nn.Linear(2, 2), prelu=nn.PReLU())
    reference, x = copy.deepcopy(model).double(), size * (1 + torch.rand(MANY, 2))
    reference(x.double()).sum().backward()
    wrap(model)(x).sum().backward()
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    assert max(error(x.grad, y.grad) for x, y in pairs if y.grad is not None) < 1e-2


@pytest.mark.parametrize("wrap", [compiled, functionalized, traced])
def test_a_bias_gradient_stays_in_float32_without_the_scale_too(wrap, monkeypatch):
    monkeypatch.setattr(native, "has_half_arithmetic", lambda dtype: False)
    model = nn.Sequential(nn.Linear(2, 2))
    wrap(model, scale_gradients=False)(torch.ones(70_001, 2)).sum().backward()
    assert model[0].bias.grad.eq(70_001).all()


@pytest.mark.parametrize("wrap", [compiled, stock_kernels, slow(functionalized)])
@pytest.mark.parametrize("name", ["residual", "convolutions", "attention", "lstm"])
def test_zeros_stay_zeros_and_a_bad_batch_shows(name, wrap):
    model, x = PROGRAMS[name](), rows()
    wrapped = wrap(model)
    for value in (0.0, torch.inf, torch.nan):
        result = wrapped(x)
        grad = torch.zeros_like(result)
        grad.view(-1)[0] = value
        found = torch.autograd.grad(result, list(model.parameters()), grad)
        assert not any(x.isfinite().all() if value else x.any() for x in found)


@pytest.mark.parametrize("wrap", [compiled, stock_kernels, functionalized, traced])
def test_an_empty_batch(wrap):
    model = net(lambda self, x: self.conv(self.fc(x).relu()[..., None]), conv=nn.Conv1d(16, 2, 1))
    wrap(model)(rows(0)).sum().backward()
    assert all(x.grad.eq(0).all() for x in model.parameters())


def test_a_batch_that_the_data_empties():
    model = net(lambda self, x: self.fc(self.fc(x[x[:, 0] > 0]).relu()))
    options = {"compiler": "aot_eager"}
    function = torch.compile(model, backend="fxcast", options=options, fullgraph=True)
    for x in (rows().abs(), -rows().abs()):
        found = [torch.autograd.grad(f(x).sum(), model.fc.bias)[0] for f in (function, model)]
        assert error(*found) < 1e-2


@pytest.mark.parametrize("wrap", [compiled, stock_kernels])
def test_hooks_retained_gradients_and_custom_backwards_see_true_values(wrap):
    seen = []

    class Watch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-1e-12, 1e-12)

    def forward(self, x):
        hooked = self.fc(x)
        hooked.register_hook(seen.append)
        return self.fc(Watch.apply(self.fc(hooked.relu())).relu()), hooked

    model, x, kept = net(forward), rows(), []
    for function in (model, wrap(model)):
        result, hooked = function(x)
        hooked.retain_grad()
        (result.sum() * 1e-11).backward()
        kept.append(hooked.grad)
    assert error(seen[1], seen[0]) < 1e-2 and error(kept[1], kept[0]) < 1e-2


def test_a_half_kernel_gets_true_gradients_and_the_report_says_so():
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.1, 0.1)

    clip = amp.half_function(lambda x: Clip.apply(x))
    model = net(lambda self, x: self.fc(clip(self.fc(x).tanh()).tanh()))
    assert worst_error(model, [rows()], compiled, sizes=[1.0]) < 1e-2
    assert "unscaled float16" in fxcast.report().notes[0]
    assert fxcast.report().gradients_scaled is False


def test_a_detached_value_does_not_reach_into_an_earlier_graph():
    def forward(self, x, earlier):
        with torch.no_grad():
            frozen = self.fc(earlier).relu()
        return self.fc((self.fc(x) + self.fc(earlier).relu().detach() + frozen).relu())

    earlier = rows(requires_grad=True).exp()
    earlier.sum().backward()
    model = net(forward)
    compiled(model)(rows(), earlier).sum().backward()
    assert model.fc.weight.grad.any()


@pytest.mark.parametrize("wrap", [compiled, stock_kernels, traced])
@pytest.mark.parametrize("wanted", ["input", "weight"])
@pytest.mark.parametrize("name", ["residual", "convolutions"])
def test_a_penalty_on_a_gradient_is_added_to_the_loss(name, wanted, wrap):
    model, x = PROGRAMS[name](), rows(requires_grad=True)

    def gradient(function):
        loss = function(x).square().sum()
        leaf = x if wanted == "input" else model.fc.weight
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return torch.autograd.grad(loss + first.square().mean(), x)[0]

    assert error(gradient(wrap(model)), gradient(model)) < 1e-2


PRODUCTS = {
    "linear": lambda self, x: self.fc(x),
    "convolution": lambda self, x: self.conv(x[..., None]),
    "batched product": lambda self, x: x[None] @ self.fc.weight[None],
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_recorded_backward_warns_once_and_names_a_way_out(name):
    model, x = net(PRODUCTS[name], conv=nn.Conv1d(16, 2, 1)), rows(requires_grad=True)

    def slope(function, create_graph=True):
        return torch.autograd.grad(function(x).sum() * 1e-12, x, create_graph=create_graph)[0]

    scales._warn_once_of_no_scale.cache_clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        assert error(slope(traced(model), create_graph=False), slope(model)) < 1e-2
        assert error(slope(traced(model, dtype="bfloat16")), slope(model)) < 1e-2
        slope(traced(model, scale_gradients=False))
        with pytest.warns(FxcastWarning, match="create_graph=True.*bfloat16"):
            slope(traced(model))
        slope(traced(model))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_each_of_a_batch_of_gradients_gets_its_own_scale():
    model, x = PROGRAMS["residual"](), rows(requires_grad=True)
    grads = torch.randn(3, 4, 16) * torch.tensor(SIZES)[:, None, None]
    actual, expected = (
        torch.autograd.grad(function(x), x, grads, is_grads_batched=True)[0]
        for function in (traced(model), model)
    )
    assert max(map(error, actual, expected)) < 1e-2


@pytest.mark.parametrize("wrap", [compiled, stock_kernels])
@pytest.mark.parametrize("name", ["convolutions", "attention", "lstm"])
def test_a_grad_scaler_changes_no_bit_of_the_weights(name, wrap):
    first, x = PROGRAMS[name](), rows()
    second = copy.deepcopy(first)
    for model in (first, second):
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=model is first)
        function, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(function(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize(
    ("dtype", "trains", "is_scaled"),
    [("float16", True, True), ("float16", False, False), ("bfloat16", True, False)],
)
def test_only_float16_training_gets_more_nodes(dtype, trains, is_scaled):
    counts, model = [], PROGRAMS["convolutions"]()

    def count(gm, examples):
        counts.append(len(gm.graph.nodes))
        return gm

    for is_on in (False, True):
        torch.compiler.reset()
        with torch.set_grad_enabled(trains):
            compiled(model, compiler=count, dtype=dtype, scale_gradients=is_on)(rows())
        report = fxcast.report()
        assert report.gradients_scaled is (is_on if is_scaled else None)
        assert ("scaled in the graph" in str(report)) == (is_on and is_scaled)
    assert (counts[1] > counts[0]) == is_scaled


CONVOLUTIONS = {
    "unbatched": (lambda: nn.Conv1d(4, 6, 3, stride=2), (4, 9)),
    "grouped": (
        lambda: nn.Conv2d(4, 6, (3, 2), padding=(2, 0), dilation=2, groups=2),
        (2, 4, 6, 5),
    ),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (2, 4, 3, 3)),
    "same": (lambda: nn.Conv1d(4, 6, 3, padding="same"), (2, 4, 5)),
    "volume": (lambda: nn.Conv3d(2, 2, 2, bias=False), (1, 2, 3, 3, 3)),
}


@pytest.mark.parametrize("wrap", [functionalized, traced, stock_kernels])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_each_kind_of_convolution(name, wrap):
    build, shape = CONVOLUTIONS[name]
    assert worst_error(nn.Sequential(build()), [torch.randn(shape)], wrap) < 3e-3


def test_a_convolution_over_raw_audio_loses_nothing_to_its_room():
    audio = 3000 * torch.randn(16, 1, 40_000)
    assert worst_error(nn.Conv1d(1, 2, 3), [audio], compiled, sizes=[1.0]) < 3e-3


def test_two_heads_in_one_convolution():
    def forward(self, x):
        both = self.both(torch.cat([self.large(x), self.small(x)], 1))
        return both[:, :4], both[:, 4:] * 1e-6

    heads = {name: nn.Conv2d(4, 4, 1) for name in ("large", "small")}
    model = net(forward, both=nn.Conv2d(8, 8, 3, groups=2), **heads)
    assert worst_error(model, [torch.randn(8, 4, 64, 64)], compiled) < 1e-2


def shared_mask(self, x):
    values = torch.tensor([[1.0], [-1.0]]).expand(512, 2, 2, 8)
    return F.scaled_dot_product_attention(x * 0.1, x * 0.1, values, self.extra)[..., 0, :]


@pytest.mark.parametrize(
    ("forward", "extra", "shape"),
    [
        (shared_mask, (2, 2), (512, 2, 2, 8)),
        (
            lambda self, x: torch.baddbmm(self.fc.bias, x, self.extra, alpha=4),
            (1, 16, 16),
            (1, 255, 16),
        ),
        (
            lambda self, x: self.fc(F.pad(x @ self.extra, (0, 0, 0, 5000), "replicate")),
            (16, 16),
            (1, 4, 16),
        ),
    ],
)
def test_other_sums_of_one_sign(forward, extra, shape):
    model, x = net(forward, extra=nn.Parameter(torch.randn(extra) / 4)), torch.ones(shape)
    found = (
        torch.autograd.grad(f(x).sum() * 1.9, model.extra)[0] for f in (stock_kernels(model), model)
    )
    assert error(*found) < 1e-2
