import copy
import gc
import json
import math
import weakref
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.diagnose import statistics
from tests.diagnose import models


def test_the_error_is_that_of_the_compiled_model():
    model, x = models.Broken(), torch.randn(32, 8)
    comparison = fxcast.compare(model, x)
    assert fxcast.report().graphs == 0
    actual = torch.compile(model, backend="fxcast", options={"compiler": "eager"})(x)
    error = ((actual - model(x)).norm() / model(x).norm()).item()
    assert 0 < comparison.error == pytest.approx(error, rel=1e-3)
    assert comparison.rows[-1].error == pytest.approx(error, rel=0.1)
    assert comparison.first_problem is None
    assert "No op overflows or diverges" in str(comparison)


def test_an_overflow_is_named_with_its_line_and_size():
    model, x = models.Scores(), torch.randn(8, 16)
    comparison = fxcast.compare(model, x)
    kind, op, _ = comparison.first_problem
    assert (kind, op.op, op.code) == ("overflows", "matmul", "scores = query @ query.T")
    file, line = op.source.rsplit(":", 1)
    assert op.code in Path(file).read_text().splitlines()[int(line) - 1]
    query = model.fc(x * 300)
    assert op.headroom == pytest.approx(65504 / (query @ query.T).abs().max().item(), rel=1e-4)
    assert comparison.error == math.inf
    text = str(comparison)
    order = ["End-to-end error", op.code, "Least headroom", "Most error added"]
    assert sorted(order, key=text.index) == order
    assert json.loads(json.dumps(comparison.to_dict()))["first_problem"]["op"]["op"] == "matmul"


def test_bfloat16_has_the_range():
    policy = fxcast.Policy(dtype="bf16")
    assert fxcast.compare(models.Scores(), torch.randn(8, 16), policy=policy).first_problem is None


def test_an_operand_that_overflows_counts():
    fc = nn.Linear(8, 8)
    fc.weight.data *= 1e-3
    kind, op, _ = fxcast.compare(fc, torch.full((2, 8), 1e5)).first_problem
    assert (kind, op.peak) == ("overflows", 1e5)


def test_cancellation_is_traced_to_the_half_op_before_it():
    comparison = fxcast.compare(models.Distances(), torch.randn(8, 16), policy=models.ALL_MATMULS)
    kind, op, cause = comparison.first_problem
    assert (kind, op.op, cause.op) == ("diverges", "sub", "matmul")
    assert max(comparison.rows, key=lambda row: row.error_added).op == "sub"


def test_a_failure_in_half_is_reported_and_one_in_float32_is_raised(capsys):
    comparison = fxcast.compare(models.Factor(), torch.randn(32, 16), policy=models.ALL_MATMULS)
    assert "not positive-definite" in comparison.failure
    kind, op, cause = comparison.first_problem
    assert (kind, op.op, cause.op) == ("raises", "linalg_cholesky", "matmul")
    assert not capsys.readouterr().err
    with pytest.raises(torch.linalg.LinAlgError):
        fxcast.compare(lambda x: torch.linalg.cholesky(-x @ x), torch.eye(4))


@pytest.mark.parametrize("breaks", [False, True])
def test_the_module_is_the_instance_that_overflows(breaks):
    problem = fxcast.compare(models.blocks(breaks), torch.randn(8, 16)).first_problem
    assert (problem.kind, problem.op.module) == ("overflows", "2.fc")


@pytest.mark.parametrize("fill", [-1e9, torch.finfo().min, -math.inf])
def test_masks_and_the_log_of_zero_are_no_alarm_and_hide_no_error(fill):
    def attend(x, mask):
        scores = (x @ x.T).masked_fill(mask, fill)
        return scores, (scores.softmax(-1) @ x), scores.softmax(-1).log()

    x, mask = torch.randn(8, 16) / 4, torch.ones(8, 8).triu(1).bool()
    comparison = fxcast.compare(attend, (x, mask))
    assert comparison.first_problem is None
    assert comparison.error < 1e-3
    assert fxcast.compare(lambda *args: attend(*args)[0], (x, mask)).error > 1e-5


def test_checkpointed_and_conditional_subgraphs_are_looked_into():
    model, x = models.Scores(), torch.randn(8, 16)
    for function in (
        lambda x: checkpoint(model, x, use_reentrant=False),
        lambda x: torch.cond(x.abs().sum() > 0, model, torch.sin, (x,)),
    ):
        assert fxcast.compare(function, x).first_problem.op.code == "scores = query @ query.T"


def test_both_runs_start_from_the_same_state_and_leave_it():
    def diagnose(model, args):
        return fxcast.compare(model, args, gradients=True)

    comparison = models.check_nothing_changes(diagnose)
    assert 0 < comparison.error < 1e-2
    assert 0 < comparison.gradients.error < 1e-2


def test_a_recurrent_module_is_compared_with_the_same_dropout():
    comparison = fxcast.compare(nn.LSTM(8, 8, 2, dropout=0.5), torch.randn(5, 3, 8))
    assert 0 < comparison.error < 2e-3
    assert [row.op for row in comparison.rows if row.headroom] == ["lstm"]


def test_no_activation_is_kept():
    fc, seen = nn.Linear(8, 8), []

    @torch.compiler.disable
    def watch(hidden):
        assert not any(reference() is not None for reference in seen[:-1])
        seen.append(weakref.ref(hidden))
        return hidden

    def function(x):
        return fc(watch(fc(x)))

    comparison = fxcast.compare(function, torch.randn(4, 8))
    gc.collect()
    assert len(comparison.rows) == 2
    assert [reference() for reference in seen] == [None, None]


def test_tokens_are_compared_when_there_is_no_float_output():
    def winners(x):
        return (x @ x.T).argmax(-1)

    assert fxcast.compare(winners, torch.eye(4)).error == 0
    assert fxcast.compare(winners, 1e3 + 1e3 * torch.eye(4)).error == 0.75
    with pytest.raises(ValueError, match="returns no tensor"):
        fxcast.compare(lambda x: None, torch.eye(4))


def test_a_model_may_take_a_gradient_in_its_forward():
    fc = nn.Linear(8, 1)

    def forces(x):
        return torch.autograd.grad(fc(x).sum(), x)[0]

    assert 0 < fxcast.compare(forces, torch.randn(4, 8, requires_grad=True)).error < 1e-3


@pytest.mark.parametrize(
    ("fields", "weight", "needs_scaler"),
    [
        ({}, 1e-7, False),
        ({"scale_gradients": False}, 1e-7, True),
        ({"scale_gradients": False}, 1.0, False),
        ({"scale_gradients": False, "dtype": "bfloat16"}, 1e-7, False),
    ],
)
def test_gradient_underflow_asks_for_a_scaler(fields, weight, needs_scaler):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    comparison = fxcast.compare(
        lambda x: model(x).square().mean() * weight,
        torch.randn(8, 16),
        policy=fxcast.Policy(**fields),
        gradients=True,
    )
    assert comparison.gradients.needs_scaler == needs_scaler
    assert ("GradScaler" in str(comparison)) == needs_scaler
    assert (comparison.gradients.underflow_share > 0.5) == needs_scaler
    assert (comparison.gradients.error > 2e-2) == needs_scaler
    assert (comparison.gradient_problem is not None) == needs_scaler
    assert comparison.gradients.scaled_error < 2e-2
    assert all(parameter.grad is None for parameter in model.parameters())


class TwoHeads(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.trunk = weight, nn.Linear(16, 16)
        self.plain, self.odd = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.odd(hidden).square().sum() * self.weight + self.plain(hidden).square().sum()


@pytest.mark.parametrize(("weight", "kind"), [(1e-10, "underflows"), (1e10, "overflows")])
def test_the_op_whose_backward_goes_wrong_is_named(weight, kind):
    model, x = TwoHeads(weight), torch.randn(8, 16)
    policy = fxcast.Policy(scale_gradients=False)
    comparison = fxcast.compare(model, x, policy=policy, gradients=True)
    assert comparison.gradient_problem[:3] == (kind, "odd", "linear")
    assert f"In backward, linear in odd {kind} first." in str(comparison)
    assert comparison.to_dict()["gradient_problem"]["module"] == "odd"
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    assert fxcast.compare(model, x, gradients=True).gradient_problem is None


def test_an_op_is_named_whose_weight_gradient_alone_overflows():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten())
    options = {"policy": fxcast.Policy(scale_gradients=False), "gradients": True}
    comparison = fxcast.compare(lambda x: model(x).sum(), torch.full((1, 1, 999), 99.0), **options)
    assert comparison.gradient_problem.kind == "overflows"
    assert comparison.gradient_problem.op == "conv1d"


def test_an_op_is_named_whose_backward_no_scale_can_mend():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)

    def model(x):
        return (second(first(x).tanh()) * 1e4).sin().sum()

    comparison = fxcast.compare(model, torch.randn(8, 16), gradients=True)
    assert comparison.gradient_problem.op == "sin"
    assert not comparison.gradients.needs_scaler


def test_gradients_of_a_frozen_model_are_an_error():
    with pytest.raises(ValueError, match="requires grad"):
        fxcast.compare(nn.Linear(4, 4).requires_grad_(False), torch.ones(4), gradients=True)


@pytest.mark.parametrize("shape", [(7,), (64, 512), (3, 251, 100)])
def test_a_sketch_estimates_the_error_beside_a_large_channel(shape):
    x = torch.randn(shape)
    x[..., 0] *= 100
    rounded = x.bfloat16().float()
    estimate = statistics.summarize(rounded).error(statistics.summarize(x))
    assert estimate == pytest.approx(((rounded - x).norm() / x.norm()).item(), rel=0.2)


def test_tensors_in_an_object_count_beside_plain_outputs():
    def model(x):
        return torch.distributions.Normal(x @ x, 1.0, validate_args=False), x

    assert fxcast.compare(model, torch.full((4, 4), 200.0)).error == float("inf")


def test_a_models_own_numpy_generator_is_put_back():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.from_numpy(self.generator.random(4))

    model = Noisy(4, 4)
    model.generator = numpy.random.default_rng(0)
    assert fxcast.compare(model, torch.randn(2, 4)).error < 2e-3


def test_a_training_step_leaves_its_optimizer_and_the_modules_in_a_dict():
    parts, x = {"norm": nn.BatchNorm1d(8), "fc": nn.Linear(8, 8)}, torch.randn(4, 8)
    parts["fc"].calls, optimizer = 0, torch.optim.Adam(parts["fc"].parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(x):
        parts["fc"].calls += 1
        (loss := parts["norm"](parts["fc"](x)).sin().sum()).backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    step(x)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    fxcast.compare(step, x)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert parts["fc"].calls == scheduler.last_epoch == 1
    assert optimizer.param_groups[0]["lr"] == 5e-4


def test_a_pending_backward_through_batch_norm_still_runs():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(4, 8)
    loss = model(x).sin().sum()
    fxcast.compare(model, x)
    loss.backward()
    assert model[0].weight.grad.any()
