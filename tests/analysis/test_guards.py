"""Code that asks whether autocast is on: guards hear yes, and all other code the truth."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.errors import FxcastWarning
from tests.programs import compiled, error, net, rows


def maybe_autocast(device, enabled=True):
    if torch.is_autocast_enabled(device) or enabled:
        return torch.autocast(device, enabled=enabled)
    return contextlib.nullcontext()


def is_mixed():
    is_on = torch.is_autocast_enabled("cpu")
    return is_on and True


def full_precision():
    return torch.autocast("cpu", enabled=False)


@torch.autocast("cpu", enabled=False)
def in_float32(layer, x):
    return layer(x.float())


def through_a_helper(self, x):
    with maybe_autocast("cpu", enabled=False):
        return F.linear(x.float(), self.fc.weight.float())


def in_a_variable(self, x):
    is_on = torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", enabled=False) if is_on else contextlib.nullcontext():
        return self.fc(x)


def with_an_early_return(self, x):
    if not torch.is_autocast_enabled():
        return self.fc(x)
    with torch.autocast("cpu", enabled=False):
        return self.fc(x.float())


def through_a_predicate(self, x):
    if is_mixed():
        with full_precision():
            return self.fc(x)
    return self.fc(x)


def only_for_float16(self, x):
    dtype = torch.get_autocast_dtype("cpu")
    if dtype == torch.float16 and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=not self.training):
            return self.fc(x.float() if x.dtype == torch.float16 else x)
    return self.fc(x)


switched_off = functools.partial(torch.autocast, "cpu", enabled=False)


def with_a_partial(self, x):
    with (switched_off if torch.is_autocast_enabled("cpu") else contextlib.nullcontext)():
        return self.fc(x)


def with_a_decorated_helper(self, x):
    return in_float32(self.fc, x) if torch.is_autocast_enabled("cpu") else self.fc(x)


@torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
def decorated(self, x):
    return self.fc(x)


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ x


def in_a_function(self, x):
    return Product.apply(x, self.fc.weight)


def in_a_checkpoint(self, x):
    return checkpoint(through_a_helper, self, x, use_reentrant=False)


def with_a_graph_break(self, x):
    with maybe_autocast("cpu", enabled=False):
        y = self.fc(x)
        torch._dynamo.graph_break()
        return self.fc(y)


def with_a_break_in_a_callee(self, x):
    def callee(x):
        torch._dynamo.graph_break()
        return F.linear(x, self.fc.weight)

    with maybe_autocast("cpu", enabled=False):
        return callee(x)


@torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
def decorated_with_a_break(self, x):
    torch._dynamo.graph_break()
    return F.linear(x, self.fc.weight)


def enabled(model):
    return fxcast.enable(model, compiler="eager")


def uncompiled(model):
    return torch.compiler.set_stance("force_eager")(fxcast.enable(model).forward)


WAYS = pytest.mark.parametrize("wrap", [compiled, enabled, uncompiled])


GUARDS = [
    *(only_for_float16, with_a_partial),
    *(through_a_helper, in_a_variable, with_an_early_return, through_a_predicate),
    *(with_a_decorated_helper, decorated, in_a_function, in_a_checkpoint, with_a_graph_break),
]


@pytest.mark.parametrize(
    ("forward", "wrap"),
    [
        *itertools.product(GUARDS, [compiled, enabled, uncompiled]),
        *itertools.product([with_a_break_in_a_callee, decorated_with_a_break], [enabled]),
    ],
)
def test_a_guard_holds_and_the_rest_is_half(forward, wrap):
    model = net(lambda self, x, y: (self.inner(x), self.fc(y)), inner=net(forward))
    x, y = 1e6 * rows(), rows()
    expected = model(x, y)
    (expected_gradient,) = torch.autograd.grad(expected[0].sum(), model.inner.fc.weight)
    guarded, other = wrap(model)(x, y)
    assert error(guarded, expected[0]) < 1e-6 < error(other, expected[1]) < 2e-3
    assert (
        error(*torch.autograd.grad(guarded.sum(), model.inner.fc.weight), expected_gradient) < 1e-6
    )


def casts_down(self, x):
    y = self.fc(x)
    return y.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else y


def casts_down_with_autocast_off(self, x):
    y = self.fc(x)
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return y.to(self.low)
    return y


def turns_it_on_again(self, x):
    was_on = torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", enabled=False) if was_on else contextlib.nullcontext():
        y = self.fc(x)
        if was_on:
            with torch.autocast("cpu", cache_enabled=False):
                return self.fc(y)
    return y


def passes_it_on(self, x):
    y, was_on = self.fc(x), torch.is_autocast_enabled("cpu")
    with torch.autocast("cpu", enabled=was_on):
        return y @ y.t()


def skips_a_step(self, x):
    return self.fc(x) if torch.is_autocast_enabled("cpu") else 2 * self.fc(x)


@torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.bfloat16)
def decorated_to_cast_down(self, x):
    return x if x.dtype == torch.bfloat16 else self.fc(x)


@WAYS
@pytest.mark.parametrize(
    "forward",
    [
        *(casts_down, casts_down_with_autocast_off, turns_it_on_again, passes_it_on),
        *(skips_a_step, decorated_to_cast_down),
    ],
)
def test_other_code_hears_the_truth(forward, wrap):
    model, x = net(forward), rows()
    model.low = torch.bfloat16
    is_also_a_guard = forward is casts_down_with_autocast_off
    with (
        pytest.warns(FxcastWarning, match="also uses")
        if is_also_a_guard
        else contextlib.nullcontext()
    ):
        expected, actual = model(x), wrap(model)(x)
    assert actual.dtype == torch.float32 and 1e-6 < error(actual, expected) < 2e-3


@WAYS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("forward", [decorated, with_an_early_return])
def test_a_model_in_another_dtype_is_not_cast_to_float32(forward, dtype, wrap):
    model, x = net(forward).to(dtype), rows(dtype=dtype)
    expected, actual = model(x), wrap(model)(x)
    assert actual.dtype == dtype and error(actual, expected) < 1e-2


def test_a_frame_is_not_shared_between_guarded_and_other_callers():
    def callee(weight, x):
        torch._dynamo.graph_break()
        return F.linear(x, weight)

    def forward(self, x):
        other = callee(self.fc.weight, x)
        with maybe_autocast("cpu", enabled=False):
            return other, callee(self.fc.weight, x)

    other, guarded = enabled(net(forward))(1e6 * rows())
    assert guarded.isfinite().all() and not other.isfinite().any()


def test_a_guard_is_left_alone_outside_fxcast():
    def forward(self, x):
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return x
        return -x

    query, x = torch.is_autocast_enabled, rows()
    assert torch.equal(enabled(net(forward))(x), x)
    assert torch.is_autocast_enabled is query
    for other in (net(forward), torch.compile(net(forward), backend="eager")):
        assert torch.equal(other(x), -x)


def test_a_guard_with_no_source_warns():
    scope = {"torch": torch}
    guard = "torch.autocast('cpu', enabled=False) if torch.is_autocast_enabled('cpu') else None"
    exec(f"def forward(self, x):\n    block = {guard}\n    return self.fc(x)", scope)
    with pytest.warns(FxcastWarning, match="cannot read its source"):
        compiled(net(scope["forward"]))(rows())


@pytest.mark.slow
@WAYS
def test_gpt2_keeps_its_upcast_attention_in_float32(wrap):
    from transformers import GPT2Config, GPT2Model

    options = {"reorder_and_upcast_attn": True, "attn_implementation": "eager", "use_cache": False}
    model = GPT2Model(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, **options)).eval()
    nn.init.normal_(model.h[0].attn.c_attn.weight, std=100)
    assert wrap(model)(torch.arange(8)[None]).last_hidden_state.isfinite().all()
    reasons = {row.reason for row in fxcast.report().rows if row.op == "baddbmm"}
    assert reasons and all(reason.startswith("autocast is disabled") for reason in reasons)
