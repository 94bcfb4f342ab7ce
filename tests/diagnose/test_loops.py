"""The diagnostics see the ops inside the step of a loop."""

import torch
from torch import nn

import fxcast
from tests.passes.loops import elman, looping, steps
from tests.programs import compiled, error


def overflowing():
    """The state grows at each step, and its product passes float16's range only in the last few."""

    def step(self, h, x):
        h = self.recur(h) + self.fc(x)
        return h, h

    model = looping(step, recur=nn.Linear(16, 16, bias=False))
    nn.init.orthogonal_(model.recur.weight, gain=4)
    return model, steps(12)


def test_explain_lists_the_ops_of_a_step():
    report = fxcast.explain(elman(), steps())
    rows = {(row.module, row.op, row.dtype) for row in report.rows}
    assert {
        ("recur", "linear", "float16"),
        ("", "tanh", "float32"),
        ("", "loop", "float32"),
    } <= rows
    assert report.half_flops_share == 1


def test_compare_names_the_op_that_overflows_in_a_late_step():
    problem = fxcast.compare(*overflowing()).first_problem
    assert (problem.kind, problem.op.module, problem.op.op) == ("overflows", "recur", "linear")


def test_compare_measures_gradients_through_a_loop():
    assert 1e-5 < fxcast.compare(elman(), steps(), gradients=True).gradients.error < 5e-3


def test_calibrate_pins_the_op_in_the_step_and_no_other():
    model, input = overflowing()
    policy = fxcast.calibrate(model, [input])
    assert [(pin.module, pin.op) for pin in policy.pins] == [("recur", "linear")]
    with torch.no_grad():
        assert 1e-6 < error(compiled(model, policy=policy)(input)[0], model(input)[0]) < 1e-2
    assert fxcast.report().lowered_ops["loop"] == 1
