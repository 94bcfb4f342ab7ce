import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.ops import scan
from fxcast.policy import Pin
from tests.passes.loops import Recorder, elman, looping, steps
from tests.programs import assert_same_program, compiled, dtypes, error, net


def products_in_step(model, input, **options):
    recorder = Recorder()
    assert_same_program(model, (input,), compiler=recorder, **options)
    return sum(op in ("linear", "mm", "addmm", "convolution") for op in recorder.ops_in_step())


def test_only_the_product_of_the_state_stays_in_the_step():
    def step(self, h, x):
        gate = self.key(self.memory).sigmoid()
        h = (self.norm(self.fc(x)) * gate + self.recur(h)).tanh()
        return h, self.head(h).log_softmax(1)

    layers = {name: nn.Linear(16, 16) for name in ("key", "recur", "head")}
    model = looping(step, norm=nn.LayerNorm(16), memory=nn.Parameter(torch.randn(16)), **layers)
    assert products_in_step(model, steps(requires_grad=True)) == 1


@pytest.mark.parametrize(
    "product",
    [
        lambda self, joined: F.linear(joined, self.weight, self.fc.bias),
        lambda self, joined: torch.addmm(self.fc.bias, joined, self.weight.t()),
    ],
    ids=["linear", "addmm"],
)
def test_a_product_over_a_concatenation_is_split(product):
    def step(self, h, x):
        h = product(self, torch.cat([x[:, :5], h, x], -1)).tanh()
        return h, h

    recorder, model = Recorder(), looping(step, weight=nn.Parameter(torch.randn(16, 37) / 6))
    assert_same_program(model, (steps(requires_grad=True),), compiler=recorder)
    assert "cat" not in recorder.ops_in_step()
    assert sum(op in ("linear", "mm") for op in recorder.ops_in_step()) == 1


BATCHED = {
    "broadcast": lambda self, x: self.fc(x * x[0] * self.grid + x.view(48)[7]),
    "dims": lambda self, x: self.fc(torch.cat(x.chunk(2, dim=1)[::-1], 1).softmax(0)),
    "reshape": lambda self, x: self.fc(x.unflatten(1, (4, 4))[..., None, :].flatten(1)),
    "mm": lambda self, x: x.mm(self.fc.weight) @ self.fc.weight,
    "lookup": lambda self, x: self.fc(self.table((x[:, 0] > 0).long())),
    "one hot": lambda self, x: self.fc(F.one_hot(x[:, 0].gt(0).long(), 16).double()),
    "convolution": lambda self, x: self.fc(self.conv(x.detach().unsqueeze(1)).squeeze(1)),
}


@pytest.mark.parametrize("name", BATCHED)
def test_work_on_a_row_is_done_for_all_rows_at_once(name):
    def step(self, h, x):
        h = h / 2 + BATCHED[name](self, x)
        return h, h

    members = {"table": nn.Embedding(2, 16), "conv": nn.Conv1d(1, 1, 3, padding=1)}
    model = looping(step, grid=torch.randn(3, 16), **members).double()
    input = steps(dtype=torch.float64, requires_grad=True)
    assert products_in_step(model, input, tolerance=1e-12) == 0


@pytest.mark.parametrize(
    "norm",
    [lambda norm, x: norm(x), lambda norm, x: F.batch_norm(x, norm.running_mean, norm.running_var)],
)
def test_batch_norm_in_eval_lets_a_product_leave_the_step(norm):
    def step(self, h, x):
        h = (self.fc(x) + norm(self.norm, self.recur(h))).tanh()
        return h, h

    model = looping(step, recur=nn.Linear(16, 16), norm=nn.BatchNorm1d(16).eval()).double()
    assert products_in_step(model, steps(dtype=torch.float64), tolerance=1e-10) == 1


@pytest.mark.parametrize(
    "like",
    [
        lambda fixed, x: fixed.type_as(x),
        lambda fixed, x: fixed.to(x),
        lambda fixed, x: fixed.view_as(x) + fixed.reshape_as(x) + fixed[0].expand_as(x),
        lambda fixed, x: torch.ones_like(x) + x.new_ones(3, 16),
    ],
    ids=["type_as", "to", "shapes", "new tensors"],
)
def test_a_constant_that_is_made_like_a_row_or_a_state_is_not_taken_for_rows(like):
    def step(self, h, x):
        h = h / 2 + self.fc(like(self.grid, x)) * x
        return h, self.fc(like(self.grid, h))

    model = looping(step, grid=torch.randn(3, 16)).double()
    products_in_step(model, steps(dtype=torch.float64), tolerance=1e-12)


def test_a_scalar_row_does_not_promote_the_others():
    def step(self, h, x):
        h = h + self.fc(x * x[0, 0].double())
        return h, h

    assert_same_program(looping(step), (steps(),))


def test_what_would_dwarf_the_rows_stays_in_the_step():
    def step(self, h, x):
        h = h + self.down(self.up(x).tanh())
        return h, h

    model = looping(step, up=nn.Linear(16, 256), down=nn.Linear(256, 16))
    assert products_in_step(model, steps()) == 2


@pytest.mark.parametrize(("batch", "products"), [(3, 1), (100, 2)])
def test_a_float64_product_that_dwarfs_its_weight_stays_in_the_step(batch, products):
    def step(self, h, x):
        h = (self.fc(x) + self.recur(h)).tanh()
        return h, h

    model = looping(step, recur=nn.Linear(16, 16))
    model.fc = nn.Linear(1, 16)
    assert products_in_step(model.double(), torch.randn(5, batch, 1).double()) == products


def test_a_product_without_a_gradient_or_with_a_write_stays_right():
    def step(self, h, x):
        gates = self.recur(h)
        gates[:, :8] *= 2
        with torch.no_grad():
            bias = self.fc(x)
        h = (gates + bias).tanh()
        return h, h

    assert_same_program(looping(step, recur=nn.Linear(16, 16)), (steps(requires_grad=True),))


@pytest.mark.parametrize(
    ("risk", "reason"),
    [
        (lambda self, h, x: (self.fc(x).square() + h.abs() + 1).log(), "feeds a logarithm"),
        (lambda self, h, x: self.fc(h + self.mask).tanh() + x, "constant outside"),
    ],
    ids=["logarithm", "mask"],
)
def test_a_risk_on_the_other_side_of_the_loops_border_keeps_a_product_in_float32(risk, reason):
    model = looping(lambda self, h, x: (risk(self, h, x), h), mask=torch.eye(3, 16) * -1e9)
    report = assert_same_program(model, (steps(),), tolerance=1e-5)
    (row,) = (row for row in report.rows if row.op == "linear")
    assert row.dtype == "float32" and row.reason.startswith(reason)


def test_a_stack_of_stock_cells_becomes_sequence_ops():
    def forward(self, inputs):
        first, state, third = inputs[0], (inputs[1], inputs[2]), inputs[:2] * 0
        outputs = []
        for x in inputs:
            first = self.gru(self.fc(x), first)
            state = self.lstm(first + x, state)
            output, third = self.rnn(state[0][:, None], third)
            outputs.append(self.fc(output))
        return torch.stack(outputs).mul_(2), first, state, third

    cells = {"gru": nn.GRUCell(16, 16), "lstm": nn.LSTMCell(16, 16)}
    model = net(forward, rnn=nn.RNN(16, 16, 2, batch_first=True), **cells)
    report = assert_same_program(model, (steps(requires_grad=True),))
    assert report.lowered_ops.keys() - {"linear"} == {"gru", "lstm", "rnn_tanh"}
    assert sum("run as one sequence op" in note for note in report.notes) == 3


@pytest.mark.parametrize("build", [nn.LSTMCell, nn.GRUCell])
def test_an_unbatched_cell_becomes_a_sequence_op_too(build):
    def forward(self, inputs):
        state = None
        for x in inputs:
            state = self.cell(x, state)
        return state

    report = assert_same_program(net(forward, cell=build(16, 16)), (steps()[:, 0],))
    assert list(report.lowered_ops) == [build.__name__.lower().removesuffix("cell")]


def read_cell_state(self, inputs):
    state, outputs = (inputs[0], inputs[1]), []
    for x in inputs:
        state = self.cell(x, state)
        outputs.append(state[1])
    return torch.stack(outputs)


def reset(self, inputs):
    state, outputs = (inputs[:2, :, :8], inputs[2:4]), []
    for x in inputs:
        keep = (x[:, :1] > 0).float()
        output, state = self.cell(x[None], (state[0] * keep, state[1] * keep))
        outputs.append(output)
    return torch.cat(outputs), state


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("forward", "cell"),
    [
        (read_cell_state, lambda: nn.LSTMCell(16, 16)),
        (reset, lambda: nn.LSTM(16, 16, 2, proj_size=8)),
    ],
    ids=["cell", "layers"],
)
def test_a_cell_whose_state_is_not_its_own_is_opened(forward, cell):
    report = assert_same_program(net(forward, cell=cell()), (steps(requires_grad=True),))
    assert report.lowered_ops["loop"] == 1 and report.half_flops_share == 1
    assert not any(row.op.startswith("lstm") for row in report.rows)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_half_layer_in_a_loop_runs_under_autocast_of_the_other_dtype(is_inside):
    def step(self, h, x):
        with torch.autocast("cpu", torch.bfloat16) if is_inside else contextlib.nullcontext():
            return self.cell((x + h)[None], h[None])[0][0].to(h.dtype), h

    model, input = looping(step, cell=nn.GRU(16, 16)).half(), steps(dtype=torch.half)
    with torch.autocast("cpu", torch.bfloat16, enabled=not is_inside):
        found = compiled(model)(input)[1]
    assert error(found, model.double()(input.double())[1]) < 1e-2


def test_autocast_elsewhere_in_the_graph_leaves_a_half_cell_to_be_opened():
    def step(self, h, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.fc(x)
        return self.cell(x.to(h.dtype) + h, h), h

    model, input = looping(step, cell=nn.GRUCell(16, 16)).half(), steps(dtype=torch.half)
    found = compiled(model)(input)[1]
    assert not any(row.op == "gru_cell" for row in fxcast.report().rows)
    assert error(found, model.double()(input.double())[1]) < 1e-2


def test_the_biases_of_an_opened_half_cell_cancel_before_they_are_rounded():
    model = looping(lambda self, h, x: (self.cell(x + h, h), h), cell=nn.RNNCell(16, 16))
    model.cell.bias_ih.data.fill_(300), model.cell.bias_hh.data.fill_(-300)
    input = steps(dtype=torch.bfloat16)
    found = compiled(model.bfloat16())(input)[1]
    assert error(found, model.double()(input.double())[1]) < 1e-2


@pytest.mark.parametrize(
    "rule", [{"blacklist": ["lstm_cell"]}, {"pins": [Pin("cell", "lstm_cell")]}], ids=str
)
def test_a_rule_on_a_cell_holds_for_its_products(rule):
    model = net(read_cell_state, cell=nn.LSTMCell(16, 16))
    with torch.no_grad():
        compiled(model, **rule)(steps())
    assert dtypes(fxcast.report(), "linear") == ["float32"] * 2


def test_the_report_counts_a_product_in_the_step_once_for_each_step():
    with torch.no_grad():
        compiled(elman())(steps(7))
    rows = [row for row in fxcast.report().rows if row.op == "linear"]
    assert {(row.module, row.dtype, row.flops) for row in rows} == {
        (module, "float16", 2 * 7 * 3 * 16 * 16) for module in ("fc", "recur")
    }


def test_the_gradient_of_addmms_weight_leaves_the_step():
    def step(self, h, x):
        h = torch.addmm(x, h, self.fc.weight).tanh()
        return h, h

    recorder = Recorder()
    assert_same_program(looping(step), (steps(requires_grad=True),), compiler=recorder)
    _, backward = scan.passes_of(recorder.scans()[0].args[0])
    assert [16, 16] not in [list(layout.sizes) for layout in backward.grouped(backward.layouts)[0]]
