import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fxcast
from fxcast.errors import FxcastWarning
from fxcast.passes import plan
from tests.programs import compiled, error, exported, net, rows, traced


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = parametrizations.weight_norm(nn.Linear(16, 16))
        self.head, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.rnn = nn.GRU(16, 8, 2, dropout=0.5)
        self.register_buffer("scale", torch.ones(8), persistent=False)

    def forward(self, x):
        h = self.head(self.head(self.rnn(self.fc(x))[0]).relu_())
        return self.norm(h) * self.scale


def test_argument_is_unchanged_and_parameters_are_shared():
    gm = torch.fx.symbolic_trace(Model())
    code, graph = gm.code, str(gm.graph)
    result = fxcast.transform(gm)
    assert (gm.code, str(gm.graph)) == (code, graph)
    assert "float16" in result.code
    assert list(result.state_dict()) == list(gm.state_dict())
    assert all(a is b for a, b in zip(result.parameters(), gm.parameters(), strict=True))


@pytest.mark.parametrize("wrap", [traced, exported])
def test_transforming_twice_changes_nothing(wrap):
    once = wrap(Model(), (rows(),))
    assert fxcast.transform(once).code == once.code
    with pytest.warns(FxcastWarning, match="already transformed") as caught:
        assert fxcast.transform(once, dtype="bf16").code == once.code
    assert caught[0].filename == __file__


def test_dynamo_graph_is_transformed():
    model, x = Model().eval(), rows()

    def backend(gm, example_inputs):
        result = fxcast.transform(gm, example_inputs)
        assert fxcast.report(result).half_flops_share == 1
        return result

    assert 0 < error(torch.compile(model.fc, backend=backend)(x), model.fc(x)) < 2e-3


def test_example_inputs_give_flops_and_run_nothing():
    model = Model()
    state = copy.deepcopy(model.state_dict())
    result = fxcast.transform(torch.fx.symbolic_trace(model), (rows(),), float_modules=["fc"])
    flops = {"fc": 16 * 16, "rnn": 24 * (16 + 8 + 8 + 8), "head": 2 * 8 * 8}
    share = 1 - flops["fc"] / sum(flops.values())
    assert fxcast.report(result).half_flops_share == pytest.approx(share)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_result_follows_a_later_change_of_dtype_or_device():
    model, x = Model().eval(), rows().double()
    result = traced(model).double()
    torch.testing.assert_close(result(x), model(x))
    assert result.float().to("meta")(x.float().to("meta")).dtype == torch.float32


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("kernels", [True, False])
def test_result_survives_copying(duplicate, kernels):
    model, x = Model(), rows()
    if duplicate is saved_and_loaded:
        # torch refuses to pickle a parametrized module.
        model.fc = nn.Linear(16, 16)
    result = traced(model, kernels=kernels)
    twin = duplicate(result)
    assert torch.equal(twin.eval()(x), result.eval()(x))
    assert twin.state_dict().keys() == result.state_dict().keys()
    assert fxcast.report(twin).rows == fxcast.report(result).rows
    twin(x).sum().backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())
    assert all(parameter.grad is None for parameter in result.parameters())


def test_result_can_be_exported_and_trained():
    result, x = traced(Model().eval()), rows()
    program = torch.export.export(result, (x,)).module()
    assert torch.equal(program(x), result(x))
    gradients = [torch.autograd.grad(m(x).square().sum(), m.head.weight) for m in (program, result)]
    assert error(gradients[0][0], gradients[1][0]) < 2e-3


def test_long_graph_needs_no_deep_recursion():
    def forward(self, x):
        for _ in range(700):
            x = self.fc(x).view(-1, 16).tanh()
        return x

    assert fxcast.report(traced(net(forward))).half_flops_share == 1


def test_failing_pass_is_named_with_the_node_and_the_users_line(monkeypatch):
    monkeypatch.setattr(plan._Planner, "product", lambda self, node: 1 / 0)

    def forward(self, x):
        return self.fc(x)  # the user's line

    with pytest.raises(
        Exception, match=r"'plan' failed at node 'linear'.*test_pipeline.py:\d+.*user's"
    ):
        compiled(net(forward))(rows())


def test_bad_arguments_name_the_way_out():
    with pytest.raises(TypeError, match="symbolic_trace"):
        fxcast.transform(Model())
    with pytest.raises(ValueError, match="Did you mean 'dtype'"):
        traced(Model(), dtpye="half")


@pytest.mark.parametrize("policy", ["policy.json", fxcast.Policy(), torch.bfloat16])
def test_a_policy_in_the_place_of_the_examples_is_an_error(policy):
    with pytest.raises(TypeError, match="as policy="):
        fxcast.transform(torch.fx.symbolic_trace(Model()), policy)


def test_examples_may_be_given_by_name():
    gm = torch.fx.symbolic_trace(net(lambda self, x: self.fc(x)))
    with pytest.warns(FxcastWarning, match=r"ignores the example inputs \['dtype'\]"):
        result = fxcast.transform(gm, {"dtype": "bf16", "x": rows(4)})
    assert [row.flops for row in fxcast.report(result).rows] == [2 * 4 * 16 * 16]


def test_lazy_module_stays_in_float32():
    model = net(lambda self, x: self.fc(self.lazy(x)), lazy=nn.LazyLinear(16))
    result, x = traced(model), rows()
    assert error(result(x), model(x)) < 2e-3
