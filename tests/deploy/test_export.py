"""`fxcast.export`: what its programs compute, hold and refuse."""

import collections
import copy
import io
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.errors import FxcastWarning
from tests.deploy.exported import (
    BATCH,
    FREE,
    LENGTH,
    MODELS,
    Net,
    Packing,
    X,
    assert_matches,
    exported,
    half_names,
    inputs_for,
    mlp,
    namespaces,
    reloaded,
)
from tests.programs import error

QUICK = [("packed", True), ("loop", False), ("first step apart", True)]
SLOW = [("lstm", True), ("decoder", True), ("projected", False)]


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_a_saved_program_takes_other_lengths_and_batches(name, kernels):
    model = MODELS[name]().eval()
    program = reloaded(exported(model, kernels=kernels))
    assert_matches(program.module(), model)
    assert list(program.state_dict) == list(model.state_dict())
    matrices = {name for name, x in model.named_parameters() if x.dim() == 2}
    assert matrices - {"embedding.weight"} <= half_names(program)
    assert kernels or namespaces(program) <= {"aten", "higher_order"}


def test_a_compiled_model_brings_its_policy_and_gives_the_same_results():
    model = Net(lambda self, x: self.mlp(self.rnn(x)[0]), rnn=nn.GRU(16, 16), mlp=mlp()).eval()
    options = {"compiler": "eager", "float_modules": ["mlp.3"]}
    compiled_model = torch.compile(model, backend="fxcast", options=options)
    program = fxcast.export(compiled_model, X)
    assert half_names(program) == {
        *("rnn.weight_ih_l0", "rnn.weight_hh_l0", "mlp.0.weight", "mlp.0.bias")
    }
    assert {row.module: row.dtype for row in fxcast.report().rows if row.flops} == {
        "rnn": "float16",
        "mlp.0": "float16",
        "mlp.3": "float32",
    }
    with torch.no_grad():
        compiled = compiled_model(X)
    assert error(program.module()(X), compiled) < error(compiled, model(X)) / 4


def test_the_model_and_the_examples_are_left_alone():
    def forward(self, x):
        self.calls += 1
        self.last = x = self.norm(self.fc(x.mul_(2)).flatten(0, 1))
        return x

    model, x = Net(forward, fc=nn.Linear(16, 8), norm=nn.BatchNorm1d(8), calls=0), X.clone()
    before = copy.deepcopy(model.state_dict())
    run = fxcast.export(model, x, dynamic_shapes=FREE).module()
    assert torch.equal(x, X) and not vars(x)
    run(x)
    assert torch.equal(x, 2 * X) and run.norm.num_batches_tracked == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.calls == 0 and not hasattr(model, "last") and model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_keywords_nested_values_and_sizes_go_in_and_out():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.offset = nn.Linear(16, 16), torch.randn(16)

        def forward(self, x, unused, *, extra, scale=1.0):
            y = self.fc(x) * scale + extra["y"] + self.offset
            return {"y": y, "same": x, "sizes": (x.shape[0], 2 * x.shape[0], 7), "none": None}

    model, shape = Model(), {0: LENGTH}
    shapes = {"x": shape, "unused": {0: BATCH}, "extra": {"y": shape}, "scale": None}
    program = fxcast.export(model, (X, X), {"scale": 2.0, "extra": {"y": X}}, dynamic_shapes=shapes)
    x, y = torch.randn(2, 9, 3, 16)
    got = program.module()(x, X, scale=2.0, extra={"y": y})
    assert error(got.pop("y"), model(x, X, extra={"y": y}, scale=2.0)["y"]) < 2e-3
    assert torch.equal(got.pop("same"), x) and got == {"sizes": (9, 18, 7), "none": None}


def test_a_state_in_a_buffer_is_carried_and_one_elsewhere_gets_a_warning():
    def forward(self, x):
        output, self.state = self.rnn(x, self.state)
        return output

    model = Net(forward, rnn=nn.GRU(16, 8), state=torch.zeros(1, 3, 8))
    with pytest.warns(FxcastWarning, match="sets state.*buffer"):
        fxcast.export(model, X)
    del model.state
    model.register_buffer("state", torch.zeros(1, 3, 8))
    run = fxcast.export(model, X).module()
    assert all(error(run(x), model(x)) < 2e-3 for x in (X, X[:1].expand_as(X), X * 0))


@pytest.mark.parametrize("start", [{}, {"state": None}])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_state_that_starts_as_nothing_gets_the_warning_and_a_kept_output_none(layer, start):
    def forward(self, x):
        self.kept, self.state = self.rnn(x, getattr(self, "state", None))
        return self.kept

    model = Net(forward, rnn=layer(16, 8), kept=None, **start)
    with pytest.warns(FxcastWarning, match=r"sets state(\[0], state\[1])?, but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("is_of_the_class", [False, True])
@pytest.mark.parametrize("start", [0.0, [], None])
def test_a_state_may_start_as_any_value_under_another_modules_name(start, is_of_the_class):
    class Model(nn.Module):
        def forward(self, x):
            self.eps = self.norm(self.fc(x)) + (self.eps or 0)
            return self.eps.tanh()

    model = Model()
    model.fc, model.norm = nn.Linear(16, 8), nn.LayerNorm(8)
    (Model if is_of_the_class else model).eps = start
    with pytest.warns(FxcastWarning, match="sets eps, but"):
        fxcast.export(model, X)


@pytest.mark.parametrize(("kind", "key"), [(dict, "h"), (collections.deque, 0)])
def test_a_state_in_a_dict_or_a_deque_gets_the_warning(kind, key):
    def forward(self, x):
        self.state[key] = self.fc(x) + self.state[key]
        return self.state[key].tanh()

    start = torch.zeros(8)
    model = Net(forward, fc=nn.Linear(16, 8), state=kind({key: start} if kind is dict else [start]))
    with pytest.warns(FxcastWarning, match=rf"sets state\[{key!r}], but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_delay_line_gets_the_warning(kind):
    def forward(self, x):
        self.line.append(self.fc(x) + self.line[0])
        del self.line[0]
        return self.line[-1].tanh()

    model = Net(forward, fc=nn.Linear(16, 8), line=kind([torch.zeros(8), torch.zeros(8)]))
    with pytest.warns(FxcastWarning, match=r"sets line\[1], but"):
        fxcast.export(model, X)


def test_a_state_in_nested_containers_gets_the_warning():
    def forward(self, x):
        state = self.layers[0]["cell"]
        state["h"] = self.fc(x) + state["h"]
        return state["h"].tanh()

    model = Net(forward, fc=nn.Linear(16, 8), layers=[{"cell": {"h": torch.zeros(8)}}])
    model.layers[0]["all"] = model.layers
    with pytest.warns(FxcastWarning, match=r"sets layers\[0]\['cell']\['h'], but"):
        fxcast.export(model, X)


@pytest.mark.parametrize("start", [{}, {"eps": None}])
def test_a_table_that_is_built_once_and_a_logged_value_are_no_states(start):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(x.size(-1)).cos()
        self.eps = self.log["mean"] = x.mean()  # The norm reads an attribute of that name.
        return self.norm(self.fc(x + self.table))

    model = Net(forward, fc=nn.Linear(16, 8), norm=nn.LayerNorm(8), table=None, log={}, **start)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        assert 0 < error(fxcast.export(model, X).module()(X), model(X)) < 2e-3


@pytest.mark.parametrize(
    ("start", "refusal"),
    [
        (None, pytest.warns(FxcastWarning, match="gives state a first value.*call the model once")),
        (torch.zeros(0), pytest.raises(ValueError, match=r"state, of shape \[0\].*model once")),
    ],
)
def test_a_buffer_that_gets_its_shape_in_the_first_call_needs_that_call(start, refusal):
    def forward(self, x):
        is_unset = self.state is None or not self.state.numel()
        self.state = self.fc(x) + (0 if is_unset else self.state / 2)
        return self.state.tanh()

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("state", start)
    with refusal:
        fxcast.export(model, X)
    with torch.no_grad():
        model(X)
    run = fxcast.export(model, X).module()
    assert all(error(run(X), model(X)) < 2e-3 for _ in range(3))


def test_a_buffer_of_one_value_may_be_replaced_by_a_scalar():
    def forward(self, x):
        self.peak = (output := self.fc(x) + self.peak).max()
        return output

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("peak", torch.zeros(1))
    run = fxcast.export(model, X).module()
    assert all(error(run(X), model(X)) < 2e-3 for _ in range(3))


def test_a_buffer_of_one_row_may_not_lose_its_first_dimension():
    def forward(self, x):
        self.mean = (output := self.fc(x) + self.mean[0]).flatten(0, -2).mean(0)
        return output

    model = Net(forward, fc=nn.Linear(16, 8))
    model.register_buffer("mean", torch.zeros(1, 8))
    with pytest.raises(ValueError, match="keeps its shape"):
        fxcast.export(model, X)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_loop_may_read_tensors_that_are_plain_attributes(kernels):
    def forward(self, x):
        h = self.first
        for step in x:
            h = self.fc(step * self.gain + h + self.held[0]).tanh()
        for row in self.table:
            h = self.fc(h * row).tanh()
        return h

    model, x = Net(forward, fc=nn.Linear(16, 16)), torch.randn(20, 4, 16)
    model.first, model.gain = torch.randn(4, 16), torch.tensor(0.5)
    model.held, model.table = [torch.randn(16)], torch.randn(6, 16)
    program = fxcast.export(
        model, x, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], kernels=kernels
    )
    torch.export.save(program, file := io.BytesIO())
    run = torch.export.load(file).module()
    assert all(0 < error(run(x[:length]), model(x[:length])) < 2e-3 for length in (20, 7))


def test_tied_weights_stay_tied_and_one_that_float32_reads_stays_whole():
    def forward(self, x):
        x = checkpoint(self.second, self.first(x), use_reentrant=False)
        return self.third(x) + self.third.weight.sum(0) + self.first.weight.new_ones(()) / 3

    model = Net(forward, **{x: nn.Linear(16, 16, False) for x in ("first", "second", "third")})
    model.second.weight = model.first.weight
    program = exported(model, dtype="bfloat16")
    state = program.state_dict
    assert half_names(program) == {"first.weight", "second.weight"}
    assert state["first.weight"] is state["second.weight"]
    assert state["first.weight"].dtype == torch.bfloat16
    assert_matches(program.module(), model, tolerance=2e-2)


def test_a_weight_outside_the_range_of_half_stays_float32():
    model = mlp()
    model[0].weight.data[0, 0] = 1e5
    with pytest.warns(FxcastWarning, match="0.weight is outside the range of float16"):
        program = exported(model)
    assert half_names(program) == {"3.weight", "3.bias"}
    assert_matches(program.module(), model)


def test_a_weight_that_half_would_lose_stays_float32():
    model = nn.Linear(16, 4, bias=False)
    model.weight.data *= 1e-7
    with pytest.warns(FxcastWarning, match="weight is outside the range of float16"):
        program = exported(model)
    assert_matches(program.module(), model)


def test_a_large_table_is_rounded_unless_it_is_pinned():
    model, tokens = nn.Sequential(nn.Embedding(2**14, 16), nn.LayerNorm(16)), torch.arange(9)
    with pytest.warns(FxcastWarning, match="rounds the embedding 0.weight"):
        program = fxcast.export(model, tokens)
    assert half_names(program) == {"0.weight"}
    assert error(program.module()(tokens), model(tokens)) < 1e-3
    assert not half_names(fxcast.export(model, tokens, float_modules=[nn.Embedding]))


def test_a_branch_on_data_is_an_error_from_both_tracers():
    with pytest.raises(RuntimeError, match=r"(?s)neither tracer.*Dynamo.*torch.export"):
        fxcast.export(Net(lambda self, x: x if x.sum() > 0 else -x), X)


@pytest.mark.parametrize(
    ("model", "options", "kind", "message"),
    [
        (torch.relu, {}, TypeError, "takes a torch.nn.Module"),
        (nn.LazyLinear(3), {}, ValueError, "lazy module"),
        (nn.ReLU(), {"kernel": False}, ValueError, "Did you mean 'kernels'"),
        (nn.ReLU(), {"dynamic_shapes": ({3: LENGTH},)}, ValueError, "dimension 3 of input"),
        (nn.ReLU(), {"dynamic_shapes": (None, None)}, ValueError, "2 entries"),
        (nn.ReLU(), {"dynamic_shapes": True}, TypeError, "an entry for each argument"),
        (nn.ReLU(), {"kwargs": {"labels": X}}, TypeError, "leave out what the model does not take"),
    ],
)
def test_bad_arguments_are_named(model, options, kind, message):
    with pytest.raises(kind, match=message):
        fxcast.export(model, X, **options)


PINNED = {"float_modules": ["mlp.3"]}
PREPARED = {
    "compiled": lambda model: torch.compile(model, backend="fxcast", options=PINNED),
    "enabled": lambda model: fxcast.enable(model, **PINNED),
    "frozen": lambda model: fxcast.freeze(model, X, **PINNED),
    "transformed": lambda model: fxcast.transform(torch.fx.symbolic_trace(model), **PINNED),
}


@pytest.mark.parametrize("prepare", ["enabled", "frozen", "transformed"])
def test_a_prepared_model_brings_its_policy(prepare):
    model = Net(lambda self, x: self.mlp(self.rnn(x)[0]), rnn=nn.RNN(16, 16), mlp=mlp()).eval()
    prepared = PREPARED[prepare](copy.deepcopy(model))
    kinds = list(map(type, prepared.parameters()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        program = exported(prepared, kernels=prepare != "transformed")
    assert {"rnn.weight_hh_l0", "mlp.0.weight"} <= half_names(program)
    assert "mlp.3.weight" not in half_names(program)
    assert ("fxcast" in namespaces(program)) == (prepare != "transformed")
    assert list(map(type, prepared.parameters())) == kinds
    assert_matches(program.module(), model)


@pytest.mark.parametrize("prepare", ["compiled", "enabled", "frozen"])
def test_torchs_export_of_a_compiled_model_says_what_to_do(prepare):
    model = PREPARED[prepare](Net(lambda self, x: self.mlp(x), mlp=mlp()))
    with pytest.warns(FxcastWarning, match="plain float32.*fxcast.export"):
        program = torch.export.export(model, (X,))
    assert {type(x) for x in program.parameters()} == {nn.Parameter}


def test_torchs_export_of_another_backends_model_is_quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FxcastWarning)
        assert torch.export.export(torch.compile(mlp(), backend="eager"), (X,))


def test_a_program_without_kernels_checks_the_lengths_that_it_packs_by():
    model = Packing(Net(lambda self, x: (x, x.data)), 16)
    run, (tokens, _) = exported(model, kernels=False).module(), inputs_for(model)
    for lengths in ([7, 2, 2], [3, 0, 2]):
        with pytest.raises(RuntimeError, match=r"(?i)length"):
            run(tokens, torch.tensor(lengths))


WITHOUT_FXCAST = """
import sys, torch
sys.modules["fxcast"] = None
x, expected = torch.load("case.pt")
torch.testing.assert_close(torch.export.load("model.pt2").module()(x), expected, atol=3e-3, rtol=0)
"""


@pytest.mark.slow
def test_a_program_without_kernels_runs_without_fxcast(tmp_path):
    model, x = MODELS["sru"](), torch.randn(11, 2, 16)
    torch.export.save(exported(model, kernels=False), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "case.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_FXCAST], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_aotinductor_compiles_kernels_and_a_loop_for_any_length(tmp_path):
    model = Net(
        lambda self, x: self.loop(self.rnn(x)[0]), rnn=nn.GRU(16, 16), loop=MODELS["loop"]()
    )
    path = torch._inductor.aoti_compile_and_package(
        exported(model), package_path=str(tmp_path / "model.pt2")
    )
    assert_matches(torch._inductor.aoti_load_package(path), model)


@pytest.mark.filterwarnings("ignore:The rule that pins")
@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("op", ["matmul", "linear"])
def test_a_pin_holds_for_the_ops_that_torchs_export_makes_of_it(op, is_decomposed):
    def forward(self, x):
        mixed = self.attention(x, x + 1, x + 2, attn_mask=torch.zeros(6, 6))[0]
        return self.head(mixed) @ x.mT

    model = Net(forward, attention=nn.MultiheadAttention(16, 2), head=nn.Linear(16, 16)).eval()
    pins = [(name, op) for name in ("", "attention", "head")]
    program = torch.export.export(model, (X,))
    module = (program.run_decompositions() if is_decomposed else program).module()

    def pinned_flops(report):
        return sum(row.flops for row in report.rows if row.reason == "pinned")

    expected = fxcast.explain(model, X, policy=fxcast.Policy(pins=pins))
    assert pinned_flops(fxcast.report(fxcast.transform(module, pins=pins))) == pinned_flops(
        expected
    )


@pytest.mark.slow
def test_aotinductor_compiles_a_loop_that_gives_only_its_last_state(tmp_path):
    def forward(self, x):
        h = torch.zeros_like(x[0])
        for step in x:
            h = (self.fc(h) + step).tanh()
        for step in x[1:]:
            h = (self.fc(h) - step).tanh()
        return h

    model = Net(forward, fc=nn.Linear(16, 16))
    path = torch._inductor.aoti_compile_and_package(
        exported(model), package_path=str(tmp_path / "model.pt2")
    )
    assert_matches(torch._inductor.aoti_load_package(path), model)
