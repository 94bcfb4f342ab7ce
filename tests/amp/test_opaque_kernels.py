"""Rules of fxcast.amp on custom ops and autograd functions, in a graph."""

import types

import pytest
import torch
from torch import nn

from fxcast import amp
from tests.amp.helpers import FLOAT, HALF, X, compiled

kernel_calls = []


@torch.library.custom_op("amp_graphs_test::scale", mutates_args=())
def scale(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    kernel_calls.append((x.dtype, weight.dtype))
    return x * weight


def scale_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    return scale(grad, weight), scale(grad, x)


scale.register_fake(lambda x, weight: torch.empty_like(x))
scale.register_autograd(
    scale_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return scale(x, weight)

    backward = staticmethod(scale_backward)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("kernel", [scale, Scale.apply], ids=["custom_op", "autograd_function"])
@pytest.mark.parametrize(("rule", "dtype"), [("half", HALF), ("float", FLOAT), ("promote", FLOAT)])
def test_an_opaque_kernel_gets_the_rules_dtype_forward_and_backward(rule, dtype, kernel, compiler):
    library = types.SimpleNamespace(kernel=kernel)
    getattr(amp, f"register_{rule}_function")(library, "kernel")
    x, weight = torch.rand(4, 4, requires_grad=True), nn.Parameter(torch.rand(4, 4))

    def program(x, weight):
        return library.kernel(x @ x, weight)

    kernel_calls.clear()
    result = compiled(program, compiler, fullgraph=True)(x, weight)
    grads = torch.autograd.grad(result.sum(), (x, weight))
    assert kernel_calls == [(dtype, dtype)] * 3

    expected = (x.double() @ x.double()) * weight.double()
    expected_grads = torch.autograd.grad(expected.sum(), (x, weight))
    torch.testing.assert_close(
        (result, grads), (expected.float(), expected_grads), rtol=4e-3, atol=1e-4
    )


@pytest.mark.parametrize("initialized", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"), [(Scale, "apply"), (torch.ops.amp_graphs_test, "scale")], ids=["apply", "op"]
)
def test_a_kernel_can_be_registered_where_it_is_defined(owner, name, initialized):
    def program(x, weight):
        return getattr(owner, name)(x, weight)

    amp.register_half_function(owner, name)
    if initialized:
        amp.init()
    weight = nn.Parameter(torch.ones(4, 4))
    assert program(X, weight).dtype == (HALF if initialized else FLOAT)
    kernel_calls.clear()
    result = compiled(program, "aot_eager", fullgraph=True)(X, weight)
    result.sum().backward()
    assert set(kernel_calls) == {(HALF, HALF)}
    torch.testing.assert_close((result, weight.grad), (X, X))


@pytest.mark.parametrize(("dtype", "is_wrapped"), [(HALF, False), (torch.bfloat16, True)])
def test_autograd_function_that_breaks_the_graph_gets_half_arguments(dtype, is_wrapped):
    seen = []

    class Kernel(torch.autograd.Function):
        @staticmethod
        @torch.compiler.disable
        def forward(ctx, x):
            seen.append(x.dtype)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    half_kernel = amp.half_function((lambda x: Kernel.apply(x)) if is_wrapped else Kernel.apply)
    x, apply = X.clone().requires_grad_(), vars(torch.autograd.Function)["apply"]
    options = {"compiler": "aot_eager", "dtype": dtype}
    both = lambda x: (half_kernel(x + 1), Kernel.apply(x))  # noqa: E731
    result, _ = torch.compile(both, backend="fxcast", options=options)(x)
    result.sum().backward()
    assert seen == [dtype, FLOAT]
    assert result.dtype == FLOAT and x.grad.eq(2).all()
    assert vars(torch.autograd.Function)["apply"] is apply
