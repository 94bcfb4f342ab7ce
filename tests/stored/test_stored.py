"""What a release stored loads, runs and trains. Each folder has the name of its commit."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxcast
from tests.programs import error
from tests.stored.make import observe, policy

FOLDER = Path(__file__).with_name("bfd3fcc")
EXPECTED = torch.load(FOLDER / "expected.pt")

# Another CPU sums in another order, which can flip a rounding to half.
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "no_kernels": 2e-3, "sru": 1e-5, "exported": 2e-3}
each_module = pytest.mark.parametrize("name", TOLERANCES)


def load(name):
    if name == "exported":
        return torch.export.load(FOLDER / "exported.pt2").module()
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


@each_module
def test_a_stored_module_gives_the_same_output_and_gradients(name):
    found = observe(load(name), EXPECTED["input"])
    assert found.keys() == EXPECTED[name].keys()
    for key, expected in EXPECTED[name].items():
        assert error(found[key], expected) <= TOLERANCES[name], key


@each_module
def test_a_stored_module_trains(name):
    module, losses = load(name), []
    optimizer = torch.optim.Adam(module.parameters(), lr=0.03, fused=True)
    for _ in range(12):
        optimizer.zero_grad()
        output = module(EXPECTED["input"])
        loss = ((output[0] if name == "sru" else output) - 1).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_stored_module_keeps_its_report_and_its_cache_and_can_be_stored_again(name, tmp_path):
    module = load(name)
    with torch.no_grad():
        module(EXPECTED["input"]), module(EXPECTED["input"])
    report = fxcast.report(module)
    assert {row.op for row in report.rows if row.dtype == name} >= {"lstm", "gru_cell", "sru"}
    assert report.cache_hits == report.cache_misses > 0 and name in str(report)
    torch.save(module, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt", weights_only=False)
    assert torch.equal(again(EXPECTED["input"]), module(EXPECTED["input"]))


def test_a_stored_policy_is_equal_to_a_new_one():
    assert load("policy") == policy() and hash(load("policy")) == hash(policy())
    assert fxcast.explain(torch.nn.Linear(2, 2), torch.ones(2), policy=load("policy")).rows


def test_a_stored_report_prints():
    assert "lstm" in str(load("report")) and "lstm" in load("report")._repr_html_()


def test_a_pickle_loads_with_no_import_of_fxcast():
    module = f"torch.load({str(FOLDER / 'float16.pt')!r}, weights_only=False)"
    subprocess.run(
        [sys.executable, "-c", f"import torch; {module}(torch.ones(5, 3, 8))"], check=True
    )
