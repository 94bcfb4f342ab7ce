"""Programs that are more than a straight line of ops."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxcast
from tests.marks import slow
from tests.programs import (
    EVERY_TRACER,
    assert_same_program,
    compiled,
    dtypes,
    error,
    exported,
    functionalized,
    inductor,
    net,
    rows,
    traced,
)

SAVE_PRODUCTS = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)


def block():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))


@pytest.mark.parametrize("wrap", [compiled, functionalized])
@pytest.mark.parametrize("options", [{}, {"context_fn": SAVE_PRODUCTS}])
def test_checkpointed_body_is_planned(wrap, options):
    def forward(self, x):
        return checkpoint(self.block, self.fc(x), use_reentrant=False, **options)

    report = assert_same_program(net(forward, block=block()), (rows(),), wrap)
    assert dtypes(report, "linear") == ["float16"] * 3


@pytest.mark.parametrize("wrap", [compiled, functionalized, exported])
@pytest.mark.parametrize("sign", [1, slow(-1)])
def test_branches_of_cond_are_planned(wrap, sign):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda h: self.block(h), lambda h: h.cos(), (self.fc(x),))

    report = assert_same_program(net(forward, block=block()), (rows().abs() * sign,), wrap)
    assert dtypes(report, "linear") == ["float16"] * 3


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, basis):
        ctx.save_for_backward(basis)
        return x @ basis

    @staticmethod
    def backward(ctx, grad):
        return -grad @ ctx.saved_tensors[0].T, None


@pytest.mark.parametrize("wrap", [compiled, functionalized])
def test_custom_function_keeps_its_dtypes_and_its_backward(wrap):
    def forward(self, x):
        return self.fc(ReverseGradient.apply(self.fc(x), self.basis))

    assert_same_program(net(forward, basis=rows(16)), (rows(),), wrap)


@pytest.mark.parametrize("wrap", [compiled, functionalized])
def test_tensor_hook_sees_every_use(wrap):
    def forward(self, x):
        h = self.fc(x)
        h.register_hook(lambda grad: grad * -3)
        return self.fc(h.tanh()) + self.fc(h)

    assert_same_program(net(forward), (rows(),), wrap)


def test_returned_activation_has_its_whole_gradient():
    def forward(self, x):
        h = self.fc(x)
        return h, self.fc(h.tanh()).sum() + self.fc(h).sum()

    model, x = net(forward), rows()
    expected, actual = (torch.autograd.grad(*run(x)[::-1]) for run in (model, traced(model)))
    assert error(actual[0], expected[0]) < 2e-3


def test_module_hooks_run_in_a_traced_graph():
    model = net(lambda self, x: self.fc(self.block(x)), block=block())
    model.fc.register_forward_hook(lambda module, args, output: output * 2)
    report = assert_same_program(model, (rows(),), traced)
    assert report.rows[-1].reason == "has hooks"


def test_values_cross_a_graph_break_in_float32():
    @torch.compiler.disable
    def outside(h):
        assert h.dtype == torch.float32
        return h.mul_(2)

    report = assert_same_program(net(lambda self, x: self.fc(outside(self.fc(x)))), (rows(),))
    assert (report.graphs, report.half_flops_share) == (2, 1)


@pytest.mark.parametrize("compiler", ["aot_eager", slow("inductor")])
def test_one_graph_serves_dynamic_shapes(compiler):
    def forward(self, x):
        h = self.fc(x).view(x.shape[0], -1, 16)
        return self.cell(self.attention(h, h, h)[0].sum(0))

    model = net(forward, attention=nn.MultiheadAttention(16, 2), cell=nn.GRUCell(16, 8))
    options = {"compiler": compiler}
    wrapped = torch.compile(model, backend="fxcast", dynamic=True, fullgraph=True, options=options)
    for shape in ((5, 3, 16), (7, 4, 16), (9, 6, 16)):
        x = torch.randn(shape, requires_grad=True)
        actual, expected = wrapped(x), model(x)
        assert error(actual, expected) < 3e-3
        assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected))) < 5e-3
    assert fxcast.report().graphs == 1


@pytest.mark.parametrize("wrap", [*EVERY_TRACER, slow(inductor)])
def test_channels_last_is_kept(wrap):
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.SiLU(), nn.AvgPool2d(2), nn.ConvTranspose2d(8, 4, 2)
    )
    model = net(lambda self, x: self.layers(x), layers=layers).to(memory_format=torch.channels_last)
    x = torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    assert assert_same_program(model, (x,), wrap).half_flops_share == 1
    assert wrap(model, (x,))(x).stride() == model(x).stride()


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_tied_and_parametrized_weights(wrap):
    model = net(
        lambda self, ids: self.fc(self.normed(self.embed(ids))),
        embed=nn.Embedding(16, 16),
        normed=parametrizations.weight_norm(nn.Linear(16, 16)),
    )
    model.fc.weight = model.embed.weight
    report = assert_same_program(model, (torch.tensor([3, 3, 8]),), wrap)
    assert dtypes(report, "linear") == ["float16"] * 2


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_callers_autocast_region_decides(wrap):
    def forward(self, x):
        h = self.fc(x)
        return torch.cat([self.fc(h.relu()), h]), (h @ h.T).softmax(-1)

    model, x = net(forward), rows()
    wrapped = wrap(model, (x,))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(wrapped(x), model(x), atol=0, rtol=0)
    assert 0 < error(wrapped(x)[0], model(x)[0]) < 2e-3


def test_one_model_under_two_policies():
    model, x = net(lambda self, x: self.fc(x)), rows()
    versions = {dtype: compiled(model, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)}
    for dtype, wrapped in [*versions.items()] * 2:
        result = wrapped(x)
        assert torch.equal(result, result.to(dtype).float())
        assert torch.equal(result, result.bfloat16().float()) == (dtype == torch.bfloat16)


def second_derivative(function, x):
    x = x.clone().requires_grad_()
    (first,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


@pytest.mark.parametrize(
    "derive",
    [
        second_derivative,
        lambda function, x: torch.func.grad(function)(x),
        lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
        lambda function, x: torch.vmap(function)(torch.stack([x, x * 2])),
        lambda function, x: torch.vmap(torch.func.grad(function))(torch.stack([x, x * 2])),
    ],
)
def test_function_transforms_are_right(derive):
    def forward(self, x):
        h = self.fc(self.fc(x).tanh()) + self.fc(x)
        return self.sru(self.cell(h)[None])[0].square().sum()

    model = net(forward, cell=nn.GRUCell(16, 8), sru=fxcast.nn.SRU(8, 8, 1))
    float32, x = traced(model, float_modules=["*"], kernels=False), rows()
    assert error(derive(traced(model), x), derive(float32, x)) < 1e-2


def test_gradient_penalty_reaches_the_weights():
    def penalty_gradients(function, model):
        x = torch.ones(4, 16, requires_grad=True)
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [model.fc.weight, model.cell.weight_hh])

    def forward(self, x):
        return self.cell(self.fc(self.fc(x).tanh()), x)

    model = net(forward, cell=nn.GRUCell(16, 16))
    pairs = zip(
        penalty_gradients(traced(model), model), penalty_gradients(model, model), strict=True
    )
    assert max(error(*pair) for pair in pairs) < 1e-2
