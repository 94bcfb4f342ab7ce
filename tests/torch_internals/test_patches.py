"""A torch that lacks a hook point costs one warning, and no result."""

import pkgutil
import threading
import types

import pytest
import torch
from torch import nn

import fxcast.backend
import fxcast.torch_internals.isolation
from fxcast import amp
from fxcast.errors import FxcastWarning
from fxcast.torch_internals import patches
from tests.marks import sweep
from tests.programs import error, net

OURS = [patch for patch in patches.known.values() if patch.relies_on]


@pytest.fixture
def withdrawn(monkeypatch):
    """Takes a patch back for the length of a test."""
    were_in_place = []

    def withdraw(patch):
        were_in_place.extend([patch] if patch.state == "in place" else [])
        patch.remove()
        monkeypatch.setattr(patch, "obstacle", "")

    yield withdraw
    monkeypatch.undo()
    patches.install(*were_in_place)


def hide(monkeypatch, path):
    owner, _, name = path.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if owner is torch._dynamo.config or owner is torch._inductor.config:
        monkeypatch.delitem(owner._config, name)
    elif name == "__self__":
        monkeypatch.setattr(torch.autograd.Function, "apply", staticmethod(lambda: None))
    else:
        for holder in getattr(owner, "__mro__", [owner]):
            if name in vars(holder):
                monkeypatch.delattr(holder, name)


@pytest.mark.parametrize(
    ("patch", "path"),
    [pytest.param(x, path, id=f"{x.name}, {path}") for x in OURS for path in x.relies_on],
)
def test_a_patch_steps_aside_without_its_hook_point(withdrawn, patch, path):
    # First, since importing torch's exporter installs its patch, and Inductor needs what is hidden.
    for needed in patch.relies_on:
        pkgutil.resolve_name(needed)
    withdrawn(patch)
    with pytest.MonkeyPatch.context() as hiding, pytest.warns(FxcastWarning) as caught:
        hide(hiding, path)
        patches.install(patch)
        patches.install(patch)
    assert len(caught) == 1 and patch.without in str(caught[0].message)
    assert patch.state.startswith("stepped aside")


class Doubling(torch.autograd.Function):
    @staticmethod
    @torch.compiler.disable
    def forward(ctx, x):
        return x * 2


@pytest.mark.filterwarnings("ignore:.*Dynamo does not know how")
@pytest.mark.parametrize("patch", sweep(OURS, quick_every=6), ids=lambda patch: patch.name)
def test_results_hold_without_a_patch(withdrawn, patch):
    def forward(self, x):
        with amp.disable_casts():
            x = self.fc(x)
        return amp.half_function(lambda x: Doubling.apply(x))(self.gru(x)[0])

    withdrawn(patch)
    patch.obstacle = "hidden"
    model, x = net(forward, gru=nn.GRU(16, 16)), torch.randn(3, 2, 16)
    options = {"compiler": "inductor" if "Inductor" in patch.name else "eager"}
    with torch.no_grad():
        assert error(torch.compile(model, backend="fxcast", options=options)(x), model(x)) < 3e-3


@pytest.fixture
def owner(monkeypatch):
    class Owner:
        def method(self, x):
            return x

    monkeypatch.setattr(patches, "known", {})
    monkeypatch.setattr(torch, "Owner", Owner, raising=False)
    return Owner


def wrapping(hook, name="method"):
    return patches.wrapping(name, "nothing is doubled", f"torch:Owner.{name}", hook)


def test_a_method_with_other_parameters_is_left_alone(owner):
    with pytest.warns(FxcastWarning, match=r"Owner.method takes \(self, x\)"):
        patches.install(wrapping(lambda original, self, x, y: 0))
    assert owner().method(3) == 3


def test_patches_that_step_aside_together_warn_once(owner):
    with pytest.warns(FxcastWarning, match="'one'.*'other'") as caught:
        patches.install(wrapping(print, "one"), wrapping(print, "other"))
    assert len(caught) == 1


def test_a_patch_that_fails_half_way_is_taken_back(owner):
    target = types.SimpleNamespace(value=1)

    def apply(undo):
        patches.replace(undo, target, "value", 2)
        patches.replace(undo, target, "added", 2)
        return target.gone

    with pytest.warns(FxcastWarning):
        patches.install(patches.Patch("example", "nothing works", apply))
    assert vars(target) == {"value": 1}


def test_a_held_patch_goes_with_its_last_holder(owner):
    patch = wrapping(lambda original, self, x: 2 * original(self, x))

    def hold():
        with patch.held():
            pass

    with patch.held():
        (other := threading.Thread(target=hold)).start()
        other.join()
        assert owner().method(3) == 6
    assert owner().method(3) == 3


def test_a_patch_goes_without_one_that_was_put_over_it(owner):
    doubling = wrapping(lambda original, self, x: 2 * original(self, x))
    with doubling.held():
        patches.install(wrapping(lambda original, self, x: 1 + original(self, x)))
        assert owner().method(3) == 7
    assert owner().method(3) == 4


def test_inductors_lowerings_come_back(withdrawn):
    from torch._inductor.lowering import lowerings

    patch, op = patches.known["Inductor: call kernels directly"], fxcast.ops.linear.matmul
    patches.install(patch)
    withdrawn(patch)
    stock = lowerings[op]
    with patch.held():
        assert lowerings[op] is not stock
    assert lowerings[op] is stock


def test_a_swap_puts_back_what_it_found_when_its_last_thread_lets_go():
    module = types.SimpleNamespace(value="stock")
    swap = patches.Swap(module, {"value": "ours"})
    module.value = "another library's"
    swap.hold()
    (other := threading.Thread(target=lambda: (swap.hold(), swap.release()))).start()
    other.join()
    assert module.value == "ours"
    swap.release()
    assert module.value == "another library's"
    module.value = "later"
    swap.release()
    assert module.value == "later"
