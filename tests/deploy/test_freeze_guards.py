"""What `freeze` refuses, and what it leaves when its example fails or writes to a weight."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast.runtime.frozen import FrozenWeight
from tests.deploy.frozen import (
    assert_equal,
    compiled,
    frozen_names,
    inference,  # noqa: F401
    matrices,
    mlp,
    quick_collections,  # noqa: F401
)

pytestmark = pytest.mark.filterwarnings("error::fxcast.errors.FxcastWarning")


def test_training_is_refused():
    model = fxcast.freeze(mlp(), torch.randn(5, 24))
    assert not model.training and not any(x.requires_grad for x in model.parameters())
    attempts = (
        model.train,
        nn.Sequential(model).train,
        copy.deepcopy(model).train,
        model.requires_grad_,
        lambda: setattr(model[0].weight, "requires_grad", True),
    )
    for attempt in attempts:
        with pytest.raises(RuntimeError, match=r"frozen by fxcast\.freeze, and cannot be trained"):
            attempt()
    assert model.eval() is model


@pytest.mark.parametrize("run", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_a_training_loop_is_refused_though_it_never_calls_train(run):
    model, input = mlp(), torch.randn(5, 24)
    earlier = torch.optim.SGD(model.parameters())
    model = run(fxcast.freeze(model, input))
    with torch.enable_grad():
        assert model(input).numpy().shape == (5, 20)
        with pytest.raises(RuntimeError, match=r"frozen by fxcast\.freeze.*fresh model"):
            model(input).sum().backward()
    for optimizer in (earlier, torch.optim.Adam(model.parameters())):
        with pytest.raises(RuntimeError, match=r"frozen by fxcast\.freeze.*fresh model"):
            optimizer.step()


def test_a_head_trains_on_a_frozen_model():
    input, head = torch.randn(5, 24), nn.Linear(20, 1)
    model, before = nn.Sequential(fxcast.freeze(mlp(), input), head), head.bias.clone()
    with torch.enable_grad():
        model(input).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(head.bias, before - 5)


def test_another_dtype_is_refused():
    input = torch.randn(5, 24)
    model = fxcast.freeze(mlp(), input)
    with pytest.raises(ValueError, match="already frozen in float16"):
        fxcast.freeze(model, input, dtype="bf16")
    with pytest.raises(ValueError, match="frozen in float16, and cannot run in bfloat16"):
        fxcast.enable(model, dtype="bf16")
    with pytest.raises(RuntimeError, match="frozen in float16, and cannot run in bfloat16"):
        compiled(model, dtype="bf16")(input)
    with pytest.raises(ValueError, match="already transformed in float16"):
        fxcast.freeze(fxcast.transform(torch.fx.symbolic_trace(mlp())), input, dtype="bf16")
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        fxcast.freeze(model.forward, input)


@pytest.mark.parametrize(
    "run",
    [
        lambda model, input, **fields: fxcast.enable(model, compiler="eager", **fields)(input),
        lambda model, input, **fields: compiled(model, **fields)(input),
        lambda model, input, **fields: fxcast.export(model, input, **fields).module()(input),
        lambda model, input, **fields: fxcast.transform(symbolic_trace(model), **fields)(input),
    ],
    ids=["enable", "compile", "export", "transform"],
)
def test_the_default_dtype_is_refused_too_if_it_is_asked_for(run):
    model, input = mlp(), torch.randn(5, 24)
    expected = compiled(model, dtype="bf16")(input)
    fxcast.freeze(model, input, dtype="bf16")
    with pytest.raises((ValueError, RuntimeError), match="in bfloat16, and cannot run in float16"):
        run(model, input, dtype="float16")
    assert_equal(run(model, input), expected)


def test_an_example_that_fails_changes_nothing():
    model = mlp()
    with pytest.raises(RuntimeError):
        fxcast.freeze(model, torch.randn(5, 7))
    assert not frozen_names(model) and all(x.requires_grad for x in model.parameters())
    assert all(module.training for module in model.modules())


def test_each_weight_is_released_before_the_next_and_a_failure_leaves_the_model_working(
    monkeypatch,
):
    model, input = mlp(), torch.randn(5, 24)
    before, convert = compiled(model)(input), FrozenWeight.of
    first = weakref.ref(model[0].weight.untyped_storage())

    def run_out_of_memory(weight, *args):
        if weight is model[3].weight:
            assert first() is None
            raise torch.OutOfMemoryError
        return convert(weight, *args)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(FrozenWeight, "of", run_out_of_memory)
        fxcast.freeze(model, input)
    assert frozen_names(model) == {"0.weight"}
    assert_equal(compiled(model)(input), before)
    mlp().load_state_dict(model.state_dict())
    assert frozen_names(fxcast.freeze(model, input)) == matrices(model)


def _halve_in_a_checkpoint(weight):
    checkpoint(lambda: weight.div_(2).sum(), use_reentrant=False)


WRITES = {
    "in a graph": lambda weight: weight.div_(2),
    "through a view": lambda weight: weight.data[:3].mul_(2),
    "uncompiled": torch.compiler.disable(lambda weight: torch._foreach_div_([weight], 2)),
    "new data": torch.compiler.disable(lambda weight: setattr(weight, "data", weight / 2)),
    "in a checkpoint": _halve_in_a_checkpoint,
}


class Rescaled(nn.Module):
    """As RWKV, it changes a weight on its first call."""

    def __init__(self, write):
        super().__init__()
        self.layers, self.write, self.is_rescaled = mlp(), write, False

    def forward(self, input, may_rescale=True):
        if may_rescale and not self.is_rescaled:
            self.write(self.layers[3].weight)
            self.is_rescaled = True
        return self.layers(input)


@pytest.mark.parametrize("was_frozen", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_examples_write_to_a_weight_is_undone(write, was_frozen):
    model, input = Rescaled(WRITES[write]), torch.randn(5, 24)
    reference = copy.deepcopy(model)
    if was_frozen:
        fxcast.freeze(model, (input, False))
    fxcast.freeze(model, input)
    torch.testing.assert_close(model(input), reference(input), rtol=0, atol=3e-3)
