import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.ops import dispatch
from tests.programs import compiled, error, net, rows, traced


def recurrent_model():
    def forward(self, x):
        return self.cell(self.fc(self.fc(x))).softmax(-1)

    return net(forward, cell=nn.GRUCell(16, 8))


def test_report_says_what_ran_how_and_why():
    compiled(recurrent_model(), weight_cache="off")(rows())
    report = fxcast.report()
    assert [(row.module, row.op, row.dtype, row.reason) for row in report.rows if row.flops] == [
        ("fc", "linear", "float16", "whitelist"),
        ("fc", "linear", "float16", "whitelist"),
        ("cell", "gru_cell", "float16", "whitelist"),
    ]
    assert all(row.source.startswith(__file__) for row in report.rows)
    for word in ("gru_cell", "fxcast C++", "shares a", "blacklist", "100.0%"):
        assert word in str(report)
    assert json.loads(json.dumps(report.to_dict()))["lowered_ops"]["gru_cell"] == 1


def test_flops_agree_with_torchs_counter():
    def forward(self, x):
        h = self.up(self.down(self.fc(x)[None]))
        return torch.einsum("bij,bkj->bik", h, h) @ h, torch.addmm(x, x, self.fc.weight)

    model = net(forward, down=nn.Conv1d(4, 6, 3, groups=2), up=nn.ConvTranspose1d(6, 4, 3))
    with FlopCounterMode(display=False) as counter:
        model(rows())
    compiled(model)(rows())
    assert sum(row.flops for row in fxcast.report().rows) == counter.get_total_flops()


def test_large_graph_fits_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = nn.Sequential()
    for index in range(60):
        layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
        model.add_module(f"a_module_with_a_long_name_{'x' * index}", layers)
    lines = str(fxcast.report(traced(model))).splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) < 200


def test_module_names_stay_text_in_a_notebook():
    model = nn.Sequential()
    model.add_module("<b>", nn.Linear(16, 2))
    compiled(model)(rows())
    page = fxcast.report()._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and "<table>" in page


@pytest.mark.falls_back
def test_fallback_warns_once_and_is_reported(monkeypatch):
    def fail(*args):
        raise OSError("no kernel today")

    monkeypatch.setattr(dispatch.implementation("rnn", "cpu"), "forward", fail)
    model, x = recurrent_model(), rows()
    wrapped = traced(model)
    with pytest.warns(FxcastWarning, match="no kernel today") as caught:
        assert max(error(wrapped(x), model(x)) for _ in range(2)) < 2e-3
    assert [warning.filename for warning in caught] == [__file__]
    report = fxcast.report(wrapped)
    assert [row.kernel for row in report.rows if row.op == "gru_cell"] == ["fxcast reference"]
    assert "no kernel today" in " ".join(report.notes)


def test_report_of_something_else_says_what_to_do():
    assert "no graph yet" in str(fxcast.report())
    with pytest.raises(ValueError, match="with no argument"):
        fxcast.report(nn.Linear(2, 2))


def test_flops_do_not_depend_on_the_order_of_keywords():
    def forward(self, x):
        h = torch.matmul(other=self.fc.weight[:, :8], input=x)[None]
        return F.scaled_dot_product_attention(query=h, attn_mask=x[0, :4], key=h, value=h)

    compiled(net(forward))(rows())
    flops = [row.flops for row in fxcast.report().rows if row.flops]
    assert flops == [2 * 4 * 16 * 8, 2 * 2 * 4 * 4 * 8]


def test_unmatched_rule_is_reported_beside_another_models_graphs():
    compiled(net(lambda self, x: self.fc(x)), float_modules=["typo"])(rows())
    compiled(net(lambda self, x: self.fc(x) + 1))(rows())
    assert "The rule 'typo' matches nothing." in fxcast.report().notes


def test_every_reset_forgets_the_graphs_of_a_model_that_was_wrapped_before_it():
    model = torch.compile(nn.Linear(16, 16), backend="fxcast", options={"compiler": "eager"})
    for _ in range(3):
        model(torch.randn(4, 16))
        assert fxcast.report().graphs == 1
        torch.compiler.reset()
        assert fxcast.report().graphs == 0
