import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast import amp
from fxcast.capture import loops
from fxcast.torch_internals import patches
from tests.passes.test_lower import CELLS
from tests.programs import (
    EVERY_TRACER,
    Casts,
    assert_same_program,
    compiled,
    dtypes,
    net,
    rows,
    traced,
)


def fxcast_ops(gm):
    return [n for n in gm.graph.nodes if getattr(n.target, "namespace", None) == "fxcast"]


@pytest.fixture
def unrolling():
    """Dynamo hands over a chain of cells, as it does for a loop that capture cannot roll."""
    importlib.import_module("fxcast.backend")
    loops.PATCH.remove()
    yield
    patches.install(loops.PATCH)


def loop(step):
    def forward(self, x):
        state, outputs = None, []
        for index in range(6):
            state = step(self, x, index, state, outputs)
            outputs.append(state[0] if isinstance(self.cell, nn.LSTMCell) else state)
        return torch.stack(outputs), state

    return forward


@pytest.mark.parametrize("wrap", EVERY_TRACER)
@pytest.mark.parametrize("name", ["lstm_cell", "gru_cell"])
@pytest.mark.parametrize(
    ("pick", "shape"),
    [
        (lambda self, x, t: x[t], (6, 3, 16)),
        (lambda self, x, t: x[:, 6 - t], (3, 8, 16)),
        (lambda self, x, t: self.fc(x[t]), (6, 16)),
    ],
)
@pytest.mark.usefixtures("unrolling")
def test_loop_of_cells_is_rolled_up(wrap, name, pick, shape):
    forward = loop(lambda self, x, t, state, _: self.cell(pick(self, x, t), state))
    args = (torch.randn(shape, requires_grad=True),)
    report = assert_same_program(net(forward, cell=CELLS[name]()), args, wrap)
    assert report.lowered_ops[name.removesuffix("_cell")] == 1
    assert name not in report.lowered_ops
    assert f"Rolled up 6 calls of {name} in cell." in report.notes


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_stacked_cells_roll_up_layer_by_layer(wrap):
    def forward(self, x):
        low = high = None
        outputs = []
        for t in range(5):
            low = self.low(x[t], low)
            high = self.high(low[0], high)
            outputs.append(self.fc(high))
        return outputs, low, high

    model = net(forward, low=nn.LSTMCell(16, 8), high=nn.GRUCell(8, 16))
    lowered = assert_same_program(model, (torch.randn(5, 2, 16),), wrap).lowered_ops
    assert (lowered["lstm"], lowered["gru"]) == (1, 1)


def test_loop_that_writes_its_outputs_into_a_buffer_is_rolled_up():
    def forward(self, x):
        state, outputs = None, x.new_zeros(5, 2, 12)
        for t, step in enumerate(x.unbind()):
            state = self.cell(step, state)
            outputs[t] = state
        return outputs

    model = net(forward, cell=nn.GRUCell(16, 12))
    assert assert_same_program(model, (torch.randn(5, 2, 16),)).lowered_ops == {"gru": 1}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("writes", [False, True])
def test_steps_that_are_stacked_or_fed_onward_show_a_write_to_the_last(dim, writes):
    def unrolled(cell, steps):
        states = [cell(steps[0])]
        for step in steps[1:]:
            states.append(cell(step, states[-1]))
        return states

    def forward(self, x):
        states = unrolled(self.cell, x.unbind())
        if writes:
            states[-1].mul_(3)
        return torch.stack(states, dim), unrolled(self.high, states)

    model = net(forward, cell=nn.GRUCell(16, 8), high=nn.GRUCell(8, 4)).requires_grad_(False)
    assert assert_same_program(model, (torch.randn(3, 2, 16),)).lowered_ops == {"gru": 2}


def test_loop_that_returns_every_whole_state_keeps_its_cells():
    def forward(self, x):
        states = [self.cell(x[0])]
        for t in (1, 2):
            states.append(self.cell(x[t], states[-1]))
        return states

    model = net(forward, cell=nn.LSTMCell(16, 8))
    report = assert_same_program(model, (torch.randn(3, 2, 16),), traced)
    assert report.lowered_ops == {"lstm_cell": 3}


def test_retained_gradient_of_an_inner_state_is_whole():
    def forward(self, x):
        first = self.cell(x[0])
        first.retain_grad()
        return first, self.cell(x[1], first)

    model, x = net(forward, cell=nn.GRUCell(16, 8)), torch.randn(2, 2, 16)
    results = [run(x) for run in (traced(model), model)]
    for _, last in results:
        last.sum().backward()
    torch.testing.assert_close(results[0][0].grad, results[1][0].grad, atol=3e-3, rtol=0)


def feedback(self, x, t, state, outputs):
    return self.cell(self.fc(outputs[-1]) if outputs else x[0], state)


def feedback_through_memory(self, x, t, state, outputs):
    if outputs:
        x[t : t + 1].copy_(outputs[-1].detach())
    return self.cell(x[t].clone(), state)


def reused_input_buffer(self, x, t, state, outputs):
    return self.cell(self.scratch.copy_(x[t]), state)


def inner_cell_state(self, x, t, state, outputs):
    if state:
        outputs.append(state[1])
    return self.cell(x[t], state)


def written_state(self, x, t, state, outputs):
    if state:
        state[0].mul_(0.5)
    return self.cell(x[t], state)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (feedback, "depends on an earlier step"),
        (feedback_through_memory, "depends on an earlier step"),
        (reused_input_buffer, "written between steps"),
        (inner_cell_state, "cell state of an inner step"),
        (written_state, "written between steps"),
    ],
)
@pytest.mark.usefixtures("unrolling")
def test_chain_that_one_op_cannot_replace_stays_as_cells(step, reason):
    model = net(loop(step), cell=nn.LSTMCell(16, 16), scratch=rows(2))
    trains = step in (feedback, inner_cell_state)
    report = assert_same_program(model.requires_grad_(trains), (torch.randn(6, 2, 16),))
    assert report.lowered_ops["lstm_cell"] == 6
    assert any(reason in note for note in report.notes)


def test_chain_with_feedback_shares_one_cast():
    model = net(loop(feedback), cell=nn.LSTMCell(16, 16))
    wrapped = traced(model, weight_cache="off")
    with Casts() as casts:
        wrapped(rows()[None])
    assert casts.of(model.cell.weight_ih) == casts.of(model.cell.weight_hh) == 1
    assert len(fxcast_ops(wrapped)) == 6


def test_burn_in_under_no_grad_is_rolled_up_apart():
    def forward(self, x):
        with torch.no_grad():
            state = self.cell(x[1], self.cell(x[0]))
        return self.cell(x[3], self.cell(x[2], state))

    model = net(forward, cell=nn.GRUCell(16, 12))
    assert assert_same_program(model, (torch.randn(4, 2, 16),), compiled).lowered_ops == {"gru": 2}


def test_rolling_keeps_the_order_of_random_draws():
    def step(self, x, t, state, outputs):
        if outputs:
            outputs[-1] = self.drop(outputs[-1])
        return self.cell(self.drop(x[t]), state)

    model = net(loop(step), cell=nn.GRUCell(16, 12), drop=nn.Dropout(0.5))
    assert_same_program(model, (torch.randn(6, 2, 16),))


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_chain_is_cut_where_the_rule_changes(wrap):
    def forward(self, x):
        with amp.disable_casts():
            early = self.cell(x[1], self.cell(x[0]))
        return early, self.cell(x[3], self.cell(x[2], early))

    model, x = net(forward, cell=nn.GRUCell(16, 8)), torch.randn(4, 2, 16)
    assert dtypes(assert_same_program(model, (x,), wrap), "gru") == ["float32", "float16"]


@pytest.mark.parametrize("draw", [F.gumbel_softmax, lambda h: torch.normal(h, 1.0), torch.poisson])
def test_any_random_op_keeps_its_turn(draw):
    def forward(self, x):
        state, samples = None, []
        for step in x:
            state = self.cell(F.dropout(step), state)
            samples.append(draw(state * 0 + 3))
        return torch.stack(samples)

    model = net(forward, cell=nn.GRUCell(16, 8))
    assert_same_program(model, (torch.randn(3, 2, 16),), gradients=False)


def run_steps(cell, inputs):
    states = [None]
    for input in inputs:
        states.append(cell(input, states[-1]))
    return states[1:]


def numpy_keywords(self, x):
    return torch.stack(run_steps(self.cell, x.unbind(axis=1)), axis=1)


def history_without_grad(self, x):
    states = run_steps(self.cell, x)
    with torch.no_grad():
        history = torch.stack(states)
    return states[-1] + history.sum(0)


def inputs_without_grad(self, x):
    with torch.no_grad():
        inputs = x.unbind()
    return run_steps(self.cell, inputs)[-1] + x[0]


@pytest.mark.parametrize("forward", [numpy_keywords, history_without_grad, inputs_without_grad])
def test_skipped_copies_keep_their_dimension_and_grad_mode(forward):
    model, x = net(forward, cell=nn.GRUCell(16, 16)), torch.randn(3, 3, 16, requires_grad=True)
    assert assert_same_program(model, (x,)).lowered_ops == {"gru": 1}


def test_returned_inputs_of_the_steps_have_gradients():
    def forward(self, x):
        inputs = x.unbind()
        return run_steps(self.cell, inputs)[-1].sum(), inputs[1]

    model, x = net(forward, cell=nn.GRUCell(16, 8)), torch.randn(3, 2, 16, requires_grad=True)
    found, expected = (torch.autograd.grad(*run(x))[0] for run in (compiled(model), model))
    torch.testing.assert_close(found, expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("steps", [1, 3])
def test_state_can_be_detached_in_place(steps):
    model = net(lambda self, x: run_steps(self.cell, x)[-1], cell=nn.LSTMCell(16, 8))
    for part in compiled(model)(torch.randn(steps, 2, 16)):
        assert not part.detach_().requires_grad
