"""Tensors that fxcast does not understand are left alone, whether the plan saw them or not."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import fxcast
from fxcast.runtime import casts
from tests.marks import slow
from tests.passes.gradients import PROGRAMS
from tests.programs import (
    compiled,
    error,
    exported,
    functionalized,
    inductor,
    net,
    report_of,
    rows,
    traced,
)


class Stingy(torch.Tensor):
    """Like a quantised weight: it knows torch's ops alone, and has no half."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return "Stingy"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Stingy(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace != "aten" or kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            raise NotImplementedError(f"Stingy has no {op} for {kwargs}")
        result = op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs)
        return return_and_correct_aliasing(op, args, kwargs, cls(result)) if op.is_view else result


class Doubling(torch.Tensor):
    """It means something else in a linear layer."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return 2 * function(*args)
        return super().__torch_function__(function, types, args, kwargs)


class Tagged(torch.Tensor):
    pass


def swap_weights(layer, kind):
    for name, weight in list(layer.named_parameters()):
        if weight.dim() > 1:
            odd = Stingy(weight.detach()) if kind is Stingy else weight.detach().as_subclass(kind)
            setattr(layer, name, nn.Parameter(odd, requires_grad=False))


def two_outputs(self, x, y):
    odd = self.odd(x)
    return odd[0] if isinstance(self.odd, nn.RNNBase) else odd, self.fc(y)


def with_examples(model):
    return fxcast.transform(torch.fx.symbolic_trace(model), [rows(), rows()])


def enabled(model):
    return fxcast.enable(model, compiler="eager")


@pytest.mark.parametrize("wrap", [traced, with_examples, compiled, functionalized, enabled])
@pytest.mark.parametrize("layer", [nn.Linear, nn.GRU, nn.GRUCell])
def test_a_weight_with_its_own_ops_keeps_them(layer, wrap):
    model, x, y = net(two_outputs, odd=layer(16, 16)), 1e6 * rows(), rows()
    swap_weights(model.odd, Stingy)
    expected = model(x, y)
    wrapped = wrap(model)
    odd, other = wrapped(x, y)
    assert error(odd, expected[0]) < 1e-6 < error(other, expected[1]) < 2e-3
    odd_rows = [row for row in report_of(wrapped).rows if row.module == "odd" and row.flops != 0]
    assert odd_rows and not any(row.planned_half for row in odd_rows)


@pytest.mark.parametrize(
    ("layer", "kind"), [(nn.Linear, Stingy), (nn.Linear, Doubling), (nn.GRU, Stingy)]
)
def test_a_weight_that_is_swapped_in_later_keeps_its_ops(layer, kind):
    model, x = net(two_outputs, odd=layer(16, 16)), 1e6 * rows()
    wrapped = traced(model)
    swap_weights(model.odd, kind)
    assert error(wrapped(x, x)[0], model(x, x)[0]) < 1e-6


@pytest.mark.parametrize("wrap", [traced, compiled, functionalized, slow(inductor)])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.Linear])
def test_a_subclass_with_no_ops_of_its_own_runs_in_half(layer, wrap):
    model = net(lambda self, x: self.layer(x)[0], layer=layer(16, 16))
    x = rows(requires_grad=True)
    expected, actual = (run(x.as_subclass(Tagged)) for run in (model, wrap(model)))
    assert type(actual) is Tagged and 1e-6 < error(actual, expected) < 2e-3
    assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected))) < 2e-3


GRAPH_LAYERS = [
    lambda self, edges, x: edges @ x,
    lambda self, edges, x: torch.addmm(x, edges, x),
    lambda self, edges, x: torch.mm(edges.to_dense().to_sparse(), x),
    lambda self, edges, x: self.fc((edges @ x).relu()),
]


@pytest.mark.parametrize("fields", [{}, {"dtype": "bf16"}, {"kernels": False}])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("forward", GRAPH_LAYERS)
def test_a_product_with_a_sparse_operand_is_float32(forward, layout, fields):
    model, x = net(forward), rows(16, requires_grad=True)
    edges = (1e6 * rows(16).relu()).to_sparse(layout=layout)
    expected, actual = model(edges, x), traced(model, **fields)(edges, x)
    assert error(actual, expected) < 1e-6
    assert error(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected))) < 1e-6


@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_gradients_keep_their_size_around_a_sparse_product(size):
    def forward(self, edges, x):
        return self.head((edges @ self.fc(x).tanh().view(16, 16)).tanh())

    model, inputs = net(forward, head=nn.Linear(16, 4)), (rows(16).relu().to_sparse(), rows(16))
    saved = io.BytesIO()
    torch.save(traced(copy.deepcopy(model)), saved)
    wrapped = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for run in (model, wrapped):
        run(*inputs).square().sum().mul(size).backward()
    for name, parameter in wrapped.named_parameters():
        assert error(parameter.grad, model.get_parameter(name).grad) < 1e-2


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_an_operand_is_not_rounded_beside_a_wider_one(dtype):
    model = net(lambda self, x, y: torch.addcmul(x, x, y))
    x, y = 1e6 * rows(), rows(dtype=dtype)
    assert torch.equal(traced(model, whitelist="addcmul")(x, y), model(x, y))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_left_alone(layout):
    model = net(lambda self, x: self.fc(x))
    x = torch.nested.nested_tensor([1e6 * rows(2), rows(3)], layout=layout)
    assert all(map(torch.equal, traced(model)(x).unbind(), model(x).unbind()))


def sru_that_gives_half():
    sru = fxcast.nn.SRU(16, 16, amp_recurrence_fp16=True)
    return net(lambda self, x: self.fc(self.sru(x[:, None])[0]), sru=sru)


@pytest.mark.parametrize("fields", [{}, slow({"dtype": "bf16"}), slow({"kernels": False})])
@pytest.mark.parametrize("program", [*PROGRAMS.values(), sru_that_gives_half])
def test_plain_operands_are_taken_in_half(program, fields):
    """Taking the float32 ones would pass any test of accuracy."""

    class Checking(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            result = super().call_function(target, args, kwargs)
            assert target is not casts.half_or_source or result is args[0]
            return result

    Checking(exported(program(), [rows()], **fields)).run(rows())
