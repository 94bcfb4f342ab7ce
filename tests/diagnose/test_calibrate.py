import dataclasses
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxcast
from fxcast.errors import FxcastWarning
from tests.diagnose import models


def compiled_error(model, x, policy):
    options = {"policy": policy, "compiler": "eager"}
    outputs = [run(x) for run in (torch.compile(model, backend="fxcast", options=options), model)]
    actual, expected = (y[0] if isinstance(y, tuple) else y for y in outputs)
    return ((actual - expected).norm() / expected.norm()).item()


def pinned(policy):
    return [(pin.module, pin.op) for pin in policy.pins]


def pinned_rows():
    return [row for row in fxcast.report().rows if row.reason.startswith("pinned")]


@pytest.mark.parametrize(
    ("kind", "code", "reason"),
    [
        (models.Scores, "scores = query @ query.T", "x float16's maximum"),
        (models.Distances, "cross = points @ points.T", "gives an error of"),
        (
            models.Factor,
            "return torch.linalg.cholesky(hidden @ hidden.T + 1e-4 * torch.eye(len(x)))",
            "gives no usable result",
        ),
    ],
)
def test_one_pin_on_an_op_without_a_module_fixes_other_inputs_too(kind, code, reason):
    model = kind()
    policy = fxcast.calibrate(model, [torch.randn(32, 16)], policy=models.ALL_MATMULS)
    assert [pin[:3] for pin in policy.pins] == [("", "matmul", code)]
    assert compiled_error(model, torch.randn(24, 16), policy) < 1e-2
    (row,) = pinned_rows()
    assert reason in row.reason
    assert {row.dtype for row in fxcast.report().rows if row.op == "linear"} == {"float16"}


@pytest.mark.filterwarnings("ignore:calibrate had to pin every product")
@pytest.mark.parametrize("breaks", [False, True])
def test_only_the_layer_that_overflows_is_pinned(breaks):
    model = models.blocks(breaks)
    policy = fxcast.calibrate(model, [torch.randn(8, 16)])
    assert pinned(policy) == [("2.fc", "linear")]
    assert compiled_error(model, torch.randn(5, 16), policy) < 1e-3


def test_a_pin_holds_inside_a_wrapper_and_when_a_part_is_compiled():
    model, x = models.blocks(), torch.randn(8, 16)
    policy = fxcast.Policy(pins=[("2.fc", "linear")])
    for other, name in ((nn.Sequential(model), "0.2.fc"), (model[2], "fc")):
        rows = fxcast.explain(other, x, policy=policy).rows
        assert [row.module for row in rows if row.reason == "pinned"] == [name]


def test_a_pin_on_the_model_itself_holds_under_ddp():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(models.Scores(), init_sync=False)
        options = {"pins": [("", "matmul")], "compiler": "eager"}
        output = torch.compile(model, backend="fxcast", options=options)(torch.randn(8, 16))
    finally:
        torch.distributed.destroy_process_group()
    assert output.isfinite().all() and len(pinned_rows()) == 2


def test_a_pin_on_a_chain_of_cells_holds_for_a_single_step():
    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.fc = nn.GRUCell(4, 4), nn.Linear(4, 4)

        def forward(self, steps):
            hidden = None
            for x in steps:
                hidden = self.cell(x, hidden)
            return self.fc(hidden)

    model, steps = Unrolled(), torch.randn(6, 2, 4) * 1e5
    rows = fxcast.explain(model, steps[:1], policy=fxcast.calibrate(model, [steps])).rows
    assert [row.op for row in rows if row.reason.startswith("pinned")] == ["gru_cell"]


def test_a_pin_whose_line_is_gone_is_reported():
    policy = fxcast.Policy(pins=[("", "matmul", "scores = q @ k")])
    (note,) = fxcast.explain(models.Scores(), torch.randn(8, 16), policy=policy).notes
    assert "scores = q @ k matches nothing" in note


def test_a_sum_that_overflows_is_pinned_and_its_terms_are_not():
    def function(x, weight):
        return torch.nn.functional.silu(x @ weight + x @ weight) @ weight

    batch = (torch.tensor([[-4e4, 1.0]]), torch.eye(2))
    assert fxcast.compare(function, batch).first_problem.op.op == "add"
    policy = fxcast.calibrate(function, [batch], headroom=1.5)
    assert pinned(policy) == [("", "add")]
    assert fxcast.compare(function, batch, policy=policy).error < 1e-3


def test_headroom_decides_what_is_near_the_range():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4), nn.Linear(4, 4))
    model[0].weight.data = torch.eye(4) * 200
    x = torch.tensor([[100.0, 3, 50, 7]])
    assert pinned(fxcast.calibrate(model, [x])) == []
    assert pinned(fxcast.calibrate(model, [x], headroom=4)) == [("0", "linear")]


class Offset(nn.Module):
    """In half, a large bias swallows the product."""

    def __init__(self, offset):
        super().__init__()
        self.fc = nn.Linear(16, 16)
        self.fc.bias.data.fill_(offset)
        self.register_buffer("offset", torch.tensor(float(offset)))

    def forward(self, x):
        return x + (self.fc(x) - self.offset) / 4


def test_the_search_takes_far_fewer_runs_than_there_are_ops(capsys):
    model = nn.Sequential(*(Offset(2000 if layer == 11 else 0) for layer in range(32)))
    policy = fxcast.calibrate(model, [torch.randn(8, 16)])
    assert pinned(policy) == [("11.fc", "linear")]
    progress = capsys.readouterr().err.rpartition("calibrating: ")[2]
    assert int(progress.split()[0]) <= 14


def test_every_batch_counts_from_any_iterable():
    model = models.Scores()
    small, large = torch.randn(8, 16) / 100, torch.randn(4, 16)
    assert pinned(fxcast.calibrate(model, [small])) == []
    loader = DataLoader(TensorDataset(torch.cat([small, large])), batch_size=8)
    state = torch.get_rng_state()
    for batches in (loader, iter([(small,), {"x": large}, small])):
        assert pinned(fxcast.calibrate(model, batches)) == [("", "matmul")]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_starting_policy_is_kept_and_a_second_calibration_adds_nothing():
    model, batches = models.blocks(), [torch.randn(8, 16)]
    policy = fxcast.calibrate(model, batches, policy=fxcast.Policy(float_modules="0"))
    assert policy.float_modules == ("0",) and len(policy.pins) == 1
    assert fxcast.calibrate(model, batches, policy=policy) == policy


def test_nothing_changes():
    policy = models.check_nothing_changes(lambda model, args: fxcast.calibrate(model, [args, args]))
    assert policy == fxcast.Policy()


def test_pinning_everything_warns():
    with pytest.warns(FxcastWarning, match="every product"):
        policy = fxcast.calibrate(Offset(2000), [torch.randn(8, 16)])
    assert pinned(policy) == [("fc", "linear")]


def test_a_tolerance_below_the_rounding_of_half_is_out_of_reach():
    with pytest.raises(ValueError, match="out of reach for float16"):
        fxcast.calibrate(models.Broken(), [torch.randn(4, 8)], tolerance=1e-6)


def test_a_model_that_never_repeats_itself_is_out_of_reach():
    fc, counter = nn.Linear(8, 8), itertools.count()
    count = torch.compiler.disable(lambda: next(counter))
    with pytest.raises(ValueError, match="with every product in float32, the error is"):
        fxcast.calibrate(lambda x: fc(x) + count(), [torch.randn(4, 8)])


@pytest.mark.parametrize(
    ("batches", "settings", "error", "message"),
    [
        ([], {}, ValueError, "no batches"),
        (torch.ones(4, 8), {}, TypeError, r"pass \[batch\]"),
        ({"x": torch.ones(4, 8)}, {}, TypeError, r"pass \[batch\]"),
        ([(torch.ones(4, 8), torch.ones(4))], {}, TypeError, "such as labels"),
        ([torch.ones(4, 8)], {"headroom": 0.5}, ValueError, "1 or more"),
        ([torch.ones(4, 8)], {"tolerance": 0}, ValueError, "out of reach"),
        ([torch.ones(4, 8)], {"tolerance": float("nan")}, ValueError, "out of reach"),
    ],
)
def test_bad_input_names_the_way_out(batches, settings, error, message):
    with pytest.raises(error, match=message):
        fxcast.calibrate(models.Broken(), batches, **settings)


def test_pin_follows_its_op_into_a_wrapper_out_of_one_and_into_a_trace():
    model, x = models.Scores(), torch.randn(32, 16)
    wrapper = nn.Sequential(model)
    of_model, of_wrapper = (fxcast.calibrate(each, [x]) for each in (model, wrapper))
    assert compiled_error(wrapper, x, of_model) < 1e-2
    assert compiled_error(model, x, of_wrapper) < 1e-2
    assert fxcast.transform(torch.fx.symbolic_trace(model), policy=of_model)(x).isfinite().all()


def test_every_batch_of_a_loader_that_reuses_its_buffer_counts():
    model, x = (
        nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 2)),
        torch.randn(8, 16),
    )
    buffer = torch.empty_like(x)
    policy = fxcast.calibrate(model, (buffer.copy_(x * scale) for scale in (1e5, 1)))
    assert [pin.module for pin in policy.pins] == ["0"]


def test_a_batch_in_a_dataclass_is_copied_too():
    Batch = dataclasses.make_dataclass("Batch", ["x", "peers"], frozen=True)
    model, buffer = nn.Linear(16, 16), torch.empty(8, 16)
    batch = Batch(buffer, [])
    batch.peers.append(batch)
    batches = (batch for scale in (1e5, 1) if buffer.normal_(std=scale).any())
    with pytest.warns(FxcastWarning, match="pin every product"):
        assert len(fxcast.calibrate(lambda batch: model(batch.x), batches).pins) == 1


def test_calibration_that_checks_nothing_warns():
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="checked nothing"):
        fxcast.calibrate(nn.Linear(16, 16), [torch.randn(8, 16)])
