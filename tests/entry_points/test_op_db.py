"""Every float32 op in torch's own database, fed from a half op and feeding another."""

import contextlib
import functools
import itertools

import pytest
import torch
from torch.fx import Graph, GraphModule, Proxy, Tracer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fxcast

UNINITIALISED = "returns uninitialised memory, so only dtypes and shapes are compared"
EXCLUDED_VALUES = dict.fromkeys(
    ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    UNINITIALISED,
) | {
    "resize_": UNINITIALISED,
    "resize_as_": UNINITIALISED,
    "linalg_pinv_singular": "its wrapper makes the singular matrix by a product, which is rounded",
    "as_strided_partial_views": "reads storage beyond its operand, which feeding it replaces",
}
UNTRACEABLE = {
    "nn.functional.triplet_margin_with_distance_loss": "FX cannot hold the module that it takes",
}


@functools.cache
def float32_ops():
    # Importing the database freezes torch.backends' flags for the whole process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as database
    # No tracer can see through its seeding of random ops, so `check` seeds them instead.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return [op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu")]


def is_float32(x):
    return isinstance(x, torch.Tensor) and x.dtype == torch.float32 and x.layout == torch.strided


def through_half(x, one):
    return (x.unsqueeze(-1) @ one).squeeze(-1)


def forms(op):
    yield "function", op.op
    if op.supports_out:
        yield "out", op.op
    for form, variant in (("method", op.method_variant), ("in place", op.inplace_variant)):
        name = getattr(variant, "__name__", "")
        if variant is not None:
            yield form, name if getattr(torch.Tensor, name, None) is variant else variant


def program_for(form, target, leaves, spec, call):
    """A function of `one` and the sample's tensors. `call` makes a call in the tracer's way."""
    result = call_directly(
        target, *tree_unflatten(tree_map_only(torch.Tensor, torch.clone, leaves), spec)
    )
    results = [result] if isinstance(result, torch.Tensor) else result
    is_tensors = isinstance(results, tuple | list) and all(map(torch.is_tensor, results))
    narrowable = [is_float32(x) for x in results] if is_tensors else []
    is_single = isinstance(result, torch.Tensor)

    def program(one, outs, *tensors):
        given = iter(tensors)
        fed = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        fed = [
            through_half(x, one) if is_float32(y) else x for x, y in zip(fed, leaves, strict=True)
        ]
        args, kwargs = tree_unflatten(fed, spec)
        if form == "out":
            call(target, args, {**kwargs, "out": outs})
            return outs
        y = call(target, args, kwargs)
        if form == "in place":
            return args[0], y
        parts = [y] if is_single else [y[index] for index in range(len(narrowable))]
        return [
            through_half(x, one) if fits else x for x, fits in zip(parts, narrowable, strict=True)
        ]

    return program, tree_map_only(torch.Tensor, torch.zeros_like, result) if form == "out" else None


def call_directly(target, args, kwargs):
    if isinstance(target, str):
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def opaque(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def by_transform(form, target, leaves, spec, count):
    tracer = Tracer()
    tracer.root, tracer.graph, tracer.tensor_attrs = torch.nn.Module(), Graph(), {}

    def call(target, args, kwargs):
        if isinstance(target, functools.partial) or getattr(target, "__name__", "") == "<lambda>":
            with contextlib.suppress(TypeError):
                if isinstance(result := target(*args, **kwargs), Proxy):
                    return result
            target = opaque(target)
        kind = "call_method" if isinstance(target, str) else "call_function"
        return tracer.create_proxy(kind, target, tuple(args), kwargs)

    program, _ = program_for(form, target, leaves, spec, call)
    inputs = [Proxy(tracer.graph.placeholder(f"x{index}"), tracer) for index in range(count + 2)]
    tracer.graph.output(tracer.create_arg(program(*inputs)))
    return fxcast.transform(GraphModule(tracer.root, tracer.graph))


def by_dynamo(form, target, leaves, spec, count):
    torch._dynamo.reset()
    program, _ = program_for(form, target, leaves, spec, call_directly)
    return torch.compile(program, backend="fxcast", options={"compiler": "eager"})


def check(op, form, target, sample, build):
    def representable(x):
        return x.half().float().nan_to_num(1.0, 1.0, 1.0) if is_float32(x) else x

    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    leaves = [representable(x) for x in leaves]
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]

    def run(program, outs):
        torch.manual_seed(0)
        fresh = tree_map_only(torch.Tensor, torch.clone, (outs, *tensors))
        return tree_leaves(program(torch.ones(1, 1), *fresh))

    try:
        program, outs = program_for(form, target, leaves, spec, call_directly)
        expected = run(program, outs)
    except Exception:
        # Not a float32 program: an in-place form that would broadcast, say.
        return False
    actual = run(build(form, target, leaves, spec, len(tensors)), outs)
    for got, want in zip(actual, expected, strict=True):
        if not isinstance(want, torch.Tensor):
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if is_float32(want) and op.full_name.replace(".", "_") not in EXCLUDED_VALUES:
            fits = want.abs() < 6e4
            scale = float(want[fits].abs().max()) if fits.any() else 0
            torch.testing.assert_close(got[fits], want[fits], rtol=0, atol=4e-3 * scale + 1e-7)
    return True


def sweep(ops, build, samples, every_form=True):
    failures, checked = [], 0
    for number, op in enumerate(ops):
        torch.manual_seed(0)
        chosen = list(itertools.islice(op.sample_inputs("cpu", torch.float32), 3 * samples))[::-3]
        function, *others = forms(op)
        if others and not every_form:
            others = [others[number % len(others)]]
        for (form, target), sample in itertools.product([function, *others], chosen):
            try:
                checked += check(op, form, target, sample, build)
            except Exception as error:
                failures.append(f"{op.full_name} ({form}): {str(error)[:200]}")
    assert not failures, "\n".join(failures)
    assert checked >= len(ops)


pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_every_op_in_a_traced_graph():
    ops = [op for op in float32_ops() if op.name not in UNTRACEABLE]
    sweep(ops, by_transform, samples=1, every_form=False)


@pytest.mark.parametrize("part", range(2))
def test_a_third_of_the_ops_under_dynamo(part):
    """Each as a function and in one other form, since Dynamo is slow."""
    sweep(float32_ops()[3 * part :: 6], by_dynamo, samples=1, every_form=False)
