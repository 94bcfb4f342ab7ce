"""`fxcast.export`: what its programs compute, hold and refuse."""

import copy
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
