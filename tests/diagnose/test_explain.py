import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fxcast
from tests.diagnose.models import Broken, check_nothing_changes
from tests.kernels.native_support import half_arithmetic

EAGER = {"compiler": "eager"}


def dtypes(report, op="linear"):
    return {row.module: row.dtype for row in report.rows if row.op == op}


def test_the_report_is_the_one_that_compiling_gives():
    model, x = Broken(), torch.randn(4, 8)
    policy = fxcast.Policy(dtype="bf16", float_modules="second")
    explained = fxcast.explain(model, (x,), policy=policy)
    assert fxcast.report().graphs == 0
    torch.compile(model, backend="fxcast", options={**EAGER, "policy": policy})(x)
    assert explained.rows == fxcast.report().rows
    assert explained.graphs == 2
    assert dtypes(explained) == {"first": "bfloat16", "second": "float32"}


@pytest.mark.parametrize("options", [{}, EAGER], ids=["inductor", "eager"])
@pytest.mark.parametrize("enables", [False, True])
def test_the_plan_is_for_the_models_own_compiler(options, enables):
    """Inductor would drop the rounding of a convolution that the CPU has no half kernel for."""
    model, x = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 6)), torch.randn(2, 4, 8)
    if enables:
        compiled = fxcast.enable(model, **options)
    else:
        compiled = torch.compile(model, backend="fxcast", options=options)
    with half_arithmetic(False), mock.patch("fxcast.compilers._inductor", lambda _, gm, __: gm):
        explained = fxcast.explain(compiled, x)
        compiled(x)
    assert [(x.op, x.reason, x.kernel) for x in explained.rows] == [
        (x.op, x.reason, x.kernel) for x in fxcast.report().rows
    ]
    assert dtypes(explained, "conv1d") == {"0": "float16" if options else "float32"}


def test_nothing_changes():
    assert dtypes(check_nothing_changes(fxcast.explain)) == {"fc": "float16"}


def test_the_model_is_not_kept_alive():
    model = Broken()
    weight = weakref.ref(model.first.weight)
    fxcast.explain(model, torch.randn(4, 8))
    del model
    gc.collect()
    assert weight() is None


def test_a_pending_backward_still_runs():
    model, x = Broken(), torch.randn(4, 8, requires_grad=True)
    loss = model(x).square().sum()
    fxcast.explain(model, x)
    loss.backward()
    assert x.grad is not None


def test_a_function_and_the_modules_it_reaches_are_left_alone():
    norm, fc = nn.BatchNorm1d(8), nn.Linear(8, 8)

    def step(x, *, scale):
        (norm(fc(x)) * scale).sum().backward()

    report = fxcast.explain(step, (torch.randn(4, 8),), {"scale": 2})
    assert list(dtypes(report).values()) == ["float16"]
    assert norm.num_batches_tracked == 0 and fc.weight.grad is None


def test_a_recurrent_module_is_one_lowered_op():
    assert fxcast.explain(nn.GRU(8, 8), torch.randn(5, 2, 8)).lowered_ops == {"gru": 1}


def test_the_callers_autocast_and_amp_rules_count():
    model, x = Broken(), torch.randn(4, 8)
    with torch.autocast("cpu"):
        assert {row.reason for row in fxcast.explain(model, x).rows} == {"left to autocast"}
    report = fxcast.explain(fxcast.amp.float_function(lambda x: model(x)), x)
    assert list(dtypes(report).values()) == ["float32", "float32"]


def test_many_calls_leave_later_compiles_their_limit_and_their_static_shapes():
    model, seen = Broken(), []

    def backend(gm, examples):
        seen.append(any(isinstance(example, torch.SymInt) for example in examples))
        return gm

    compiled = torch.compile(model, backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        compiled(torch.randn(4, 8))
        for batch in (2, 3, 5):
            assert fxcast.explain(model, torch.randn(batch, 8)).graphs == 2
        compiled(torch.randn(4, 8))
        assert seen == [False, False]
        with torch.no_grad():
            compiled(torch.randn(4, 8))
        assert seen == [False] * 4
        assert fxcast.explain(model, torch.randn(4, 8)).graphs == 2


@pytest.mark.parametrize("way", ["wrapper", "in place", "forward"])
def test_a_compiled_model_is_explained_under_the_given_policy(way):
    model = Broken()
    if way == "wrapper":
        model = torch.compile(model, backend="fxcast")
    elif way == "in place":
        model.compile(backend="fxcast")
    else:
        model.forward = torch.compile(model.forward, backend="fxcast")
    report = fxcast.explain(model, torch.randn(4, 8), policy=fxcast.Policy(dtype="bf16"))
    assert dtypes(report) == {"first": "bfloat16", "second": "bfloat16"}
    assert fxcast.report().graphs == 0


def test_bad_input_names_the_way_out():
    x = torch.randn(4, 8)
    with pytest.raises(TypeError, match="a module or a function"):
        fxcast.explain(Broken, x)
    with pytest.raises(TypeError, match="as one tuple"):
        fxcast.explain(Broken(), x, x)
    with pytest.raises(TypeError, match="such as labels"):
        fxcast.explain(Broken(), (x, x))
    with pytest.raises(ValueError, match="Call it once"):
        fxcast.explain(nn.LazyLinear(8), x)


@torch.compiler.nested_compile_region
def region(x, weight):
    return x @ weight


@pytest.mark.parametrize(
    "function",
    [
        region,
        lambda x, weight: flex_attention(*[(x @ weight)[None, None]] * 3),
        lambda x, weight: torch.while_loop(
            lambda step, x: step < 3, lambda step, x: (step + 1, x @ weight), (torch.tensor(0), x)
        ),
    ],
    ids=["region", "flex_attention", "while_loop"],
)
def test_it_runs_the_ops_that_torchs_counter_refuses(function):
    found = fxcast.explain(function, (torch.randn(4, 16), torch.randn(16, 16)))
    assert found.half_flops_share == 1
