import json
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxcast
from fxcast import Policy

STORED = Path(__file__).with_name("policy_version_1.json")
TEXT = STORED.read_text(encoding="utf-8")
POLICY = Policy(
    dtype=torch.bfloat16,
    whitelist=[torch.softmax],
    blacklist=[nn.Conv2d, "bmm"],
    half_modules="encoder.*.norm",
    float_modules=["head", nn.Conv1d],
    weight_cache="frozen",
    kernels=False,
    pins=[("décodeur.2.fc", "linear", "", "measured"), ("", "matmul", "scores = query @ key.T")],
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.json"


def test_a_policy_that_turns_the_scale_off_needs_version_2(path):
    policy = Policy(scale_gradients=False)
    policy.save(path)
    assert json.loads(path.read_text()) == {
        "version": 2,
        "dtype": "float16",
        "scale_gradients": False,
    }
    assert Policy.load(path) == policy != Policy()
    assert Policy.load(STORED).scale_gradients


def test_a_stored_version_1_file_loads_and_is_what_save_writes(path):
    assert Policy.load(STORED) == POLICY != Policy()
    assert hash(Policy.load(str(STORED))) == hash(POLICY)
    POLICY.save(path)
    assert path.read_text(encoding="utf-8") == TEXT


def test_defaults_are_left_out(path):
    Policy().save(path)
    assert path.read_text() == '{\n  "version": 1,\n  "dtype": "float16"\n}\n'


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text(), st.just("mm"), st.text(), st.text())), st.lists(st.text()))
def test_any_text_survives(path, pins, rules):
    policy = Policy(pins=pins, float_modules=rules)
    policy.save(path)
    assert Policy.load(path) == policy


def test_a_loaded_class_rule_covers_subclasses(path):
    class Head(nn.Linear):
        pass

    Policy(float_modules=nn.Linear).save(path)
    model = nn.Sequential(nn.Conv1d(2, 2, 1), Head(4, 4))
    report = fxcast.explain(model, torch.ones(1, 2, 4), policy=Policy.load(path))
    assert {row.op: row.dtype for row in report.rows} == {"conv1d": "float16", "linear": "float32"}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        *(TEXT.replace("bfloat16", name).encode() for name in ("bf16", "torch.bfloat16", "BF16")),
        TEXT.replace('"linear"', '"torch.nn.functional.linear"').encode(),
    ],
    ids=range(7),
)
def test_other_spellings_load_the_same(path, data):
    path.write_bytes(data)
    assert Policy.load(path) == POLICY


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON .*line 1 column 1"),
        (b'{"version": 1,\n}', "not valid JSON .*line [12] .*trailing commas"),
        (b"[" * 100_000, "not valid JSON"),
        (TEXT.encode("cp1252"), "can't decode byte .*Save it as UTF-8"),
        (b"[]", "must be an object"),
        (b"{}", "with a format version"),
        (b'{"version": true}', "with a format version"),
        (b'{"version": 3, "future": 0}', "version 3, which is newer"),
        (
            b'{"version": 1, "dtpye": "half"}',
            "unknown key in the file 'dtpye'. Did you mean 'dtype'",
        ),
        (b'{"version": 1, "pins": [], "pins": []}', "'pins' is given twice"),
        (b'{"version": 1, "dtype": "float32"}', "unknown half dtype"),
        (b'{"version": 1, "kernels": "no"}', "must be true or false"),
        (b'{"version": 2, "scale_gradients": 0}', "must be true or false"),
        (b'{"version": 1, "blacklist": ["sofmax"]}', "Did you mean 'softmax'"),
        (b'{"version": 1, "float_modules": [3]}', 'item 1 of "float_modules" .* must be a string'),
        (b'{"version": 1, "pins": [{"op": "mm"}]}', 'item 1 .* needs a "module"'),
        (b'{"version": 1, "pins": [{"module": "", "opp": "mm"}]}', 'key in item 1 of "pins"'),
        (b'{"version": 1}' + b" " * 2**20, "at most 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_name_and_the_cause(path, data, message):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"policy.json: .*{message}"):
        Policy.load(path)


def test_nothing_that_a_file_names_is_imported(path, tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text("class Layer: ...")
    monkeypatch.syspath_prepend(tmp_path)
    path.write_text('{"version": 1, "float_modules": ["plugin.Layer"], "blacklist": ["plugin::f"]}')
    report = fxcast.explain(nn.Linear(4, 4), torch.ones(4), policy=Policy.load(path))
    assert "plugin" not in sys.modules
    assert report.notes == ["The rule 'plugin.Layer' matches nothing."]


def test_a_failed_save_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    POLICY.save(path)
    with pytest.raises(ValueError, match="at most 1,048,576"):
        Policy(float_modules="x" * 2**20).save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        Policy().save(path)
    assert Policy.load(path) == POLICY
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(path, tmp_path):
    Policy().save(path)
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    POLICY.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert Policy.load(path) == POLICY


def test_saving_to_a_pipe_writes_to_it(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        Policy(dtype="bf16").save(path)
        assert json.load(reader) == {"version": 1, "dtype": "bfloat16"}
    assert path.is_fifo()
