import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_tagger_learns_and_is_as_accurate_on_onnx_runtime(tmp_path, capsys):
    import onnx

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "tagger_to_onnx.py"))
    path = tmp_path / "tagger.onnx"
    example["main"](["--steps", "15", "--compiler", "eager", "--output", str(path)])
    in_torch, in_onnx = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    # To tag no letter gives 79%.
    assert in_onnx > 85 and abs(in_torch - in_onnx) < 0.1
    assert [node.op_type for node in onnx.load(path).graph.node].count("LSTM") == 1
    assert path.stat().st_size < 0.56 * sum(x.nbytes for x in example["Tagger"]().parameters())
