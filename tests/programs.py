"""Ways to put a program through fxcast, and to compare what a caller sees with float32."""

import collections
import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import fxcast

HALVES = (torch.float16, torch.bfloat16)


class Net(nn.Module):
    """A 16x16 layer `fc` and any other members, with `body(self, *args)` as its forward."""

    def __init__(self, **members):
        super().__init__()
        self.fc = nn.Linear(16, 16)
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)


def net(forward, **members):
    return type("Program", (Net,), {"forward": forward})(**members)


def rows(count=4, **options):
    return torch.randn(count, 16, **options)


def compiled(model, args=(), compiler="eager", **options):
    return torch.compile(model, backend="fxcast", options={"compiler": compiler, **options})


def traced(model, args=(), **fields):
    return fxcast.transform(torch.fx.symbolic_trace(model), **fields)


def exported(model, args, **fields):
    return fxcast.transform(torch.export.export(model, tuple(args)).module(), **fields)


def functionalized(model, args=(), **options):
    return compiled(model, compiler="aot_eager", **options)


def inductor(model, args=(), **options):
    return compiled(model, compiler="inductor", **options)


EVERY_TRACER = (compiled, traced, exported)


def report_of(wrapped):
    return fxcast.report(wrapped if isinstance(wrapped, torch.fx.GraphModule) else None)


def dtypes(report, op):
    return [row.dtype for row in report.rows if row.op == op]


def error(actual, expected):
    """The relative error of the finite values. Each NaN and infinity must be the same one."""
    actual, expected = actual.detach().double(), expected.detach().double()
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)
    return float((actual - expected)[finite].norm() / expected[finite].norm().clamp_min(1e-30))


def _observe(model, args, wrap, gradients):
    model = copy.deepcopy(model)
    args = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), args
    )
    wrapped = wrap(model, copy.deepcopy(args))
    torch.manual_seed(1)
    outputs = [x for x in tree_leaves(wrapped(*args)) if isinstance(x, torch.Tensor)]
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    seen = {f"tensor {index}": x for index, x in enumerate([*outputs, *inputs])}
    storages = [x.untyped_storage().data_ptr() for x in seen.values()]
    seen |= model.state_dict()
    if gradients and (ends := [x for x in outputs if x.requires_grad]):
        weights = torch.Generator().manual_seed(2)
        terms = [x * torch.randn(x.shape, generator=weights).to(x.device) for x in ends]
        sum(term.sum() for term in terms).backward()
        leaves = [*model.named_parameters(), *enumerate(x for x in inputs if x.is_leaf)]
        seen |= {f"gradient of {key}": x.grad for key, x in leaves if x.grad is not None}
    return seen, [storages.index(storage) for storage in storages], wrapped


def assert_same_program(model, args, wrap=compiled, tolerance=5e-3, gradients=True, **options):
    """Check results, writes, aliasing and gradients against eager float32. Returns the report."""
    expected, expected_aliases, _ = _observe(model, args, lambda model, _: model, gradients)
    actual, aliases, wrapped = _observe(model, args, lambda *x: wrap(*x, **options), gradients)
    assert aliases == expected_aliases
    for key in sorted(expected.keys() | actual.keys()):
        got, want = actual.get(key), expected.get(key)
        if key.startswith("gradient") and (want is None or not want.any()):
            # A compiler gives zeros where eager autograd gives no gradient, or the reverse.
            assert got is None or not got.any(), key
            continue
        assert got is not None and want is not None, key
        assert (got.dtype, got.shape) == (want.dtype, want.shape), key
        assert got.requires_grad == want.requires_grad, key
        assert error(got, want) <= tolerance, key
    return report_of(wrapped)


class Casts(TorchDispatchMode):
    """Counts the real casts from float32 to half, by the memory that they read."""

    def __init__(self):
        super().__init__()
        self.counts, self._alive = collections.Counter(), []

    def of(self, tensor):
        return self.counts[tensor.data_ptr()]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        ours = torch.ops.fxcast
        casts = torch.ops.aten._to_copy.default, ours.pack_weight.default, ours.pack_pairs.default
        if func in casts and result.dtype in HALVES:
            self.counts[args[0].data_ptr()] += 1
            self._alive.append(args[0])
        return result
