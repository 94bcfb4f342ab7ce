"""Scripts that were written for apex.amp."""

import copy
import io

import pytest
import torch
from torch import nn

import fxcast
from fxcast import amp
from tests.enabled.helpers import enabled, is_all_half
from tests.programs import error, rows

APEX_STATE = {"loss_scaler0": {"loss_scale": 32768.0, "unskipped": 17}}


def trained():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def step(model, optimizer, x, **options):
    optimizer.zero_grad()
    with amp.scale_loss(model(x).square().mean(), optimizer, **options) as scaled:
        scaled.backward()
    optimizer.step()


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_a_script_trains_as_in_float32(level):
    (model, optimizer), batches = trained(), torch.randn(3, 2, 8, 16)
    plain, plain_optimizer = copy.deepcopy((model, optimizer))
    start = weights(model)
    given = amp.initialize(
        model, optimizer, opt_level=level, keep_batchnorm_fp32="True", loss_scale="128.0"
    )
    assert given == (model, optimizer)
    for first, second in batches:
        for x in (first, second):
            with amp.scale_loss(
                model(x).square().mean(), optimizer, delay_unscale=x is first
            ) as loss:
                loss.backward()
            plain(x).square().mean().backward()
        for each in (optimizer, plain_optimizer):
            nn.utils.clip_grad_norm_(amp.master_params(each), 0.5)
            each.step()
            each.zero_grad()
    assert error(weights(model) - start, weights(plain) - start) <= (0 if level == "O0" else 1e-2)
    assert is_all_half(model, lambda: model(first)) == (level != "O0")


def test_lists_of_models_optimizers_and_losses():
    models, optimizers = map(list, zip(trained(), trained(), strict=True))
    assert amp.initialize(models, optimizers, num_losses=2) == (models, optimizers)
    before, x = [weights(model) for model in models], rows()
    step(models[0], optimizers[0], x * torch.inf)
    step(models[1], optimizers[1], x, loss_id=1)
    assert [torch.equal(weights(a), b) for a, b in zip(models, before, strict=True)] == [
        True,
        False,
    ]
    assert [state["unskipped"] for state in amp.state_dict().values()] == [0, 1]
    assert all(is_all_half(model, lambda model=model: model(x)) for model in models)
    with pytest.raises(ValueError, match="num_losses=3"):
        step(models[0], optimizers[0], x, loss_id=2)


def test_only_the_bad_step_is_skipped_and_a_scheduler_keeps_its_hook(capsys):
    model, optimizer = amp.initialize(*trained())
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    own_step, before = optimizer.step, weights(model)
    for delay in (True, False, False):
        with amp.scale_loss(model(rows()).sum() * torch.nan, [optimizer], delay_unscale=delay) as x:
            x.backward()
    optimizer.step()
    assert torch.equal(weights(model), before) and not optimizer.state
    assert optimizer.step is own_step and "Skipping step" in capsys.readouterr().out
    step(model, optimizer, rows())
    assert weights(model).isfinite().all() and not torch.equal(weights(model), before)


def test_a_later_call_for_a_teacher_takes_nothing_from_the_first():
    model, optimizer = amp.initialize(*trained())
    amp.load_state_dict(APEX_STATE)
    amp.initialize(trained()[0], opt_level="O0")
    assert amp.state_dict() == APEX_STATE
    amp.initialize(*trained(), opt_level="O0")
    step(model, optimizer, rows() * torch.inf)
    assert weights(model).isfinite().all()


@pytest.mark.filterwarnings("error::fxcast.errors.FxcastWarning")
@pytest.mark.parametrize("order", [list, reversed])
def test_a_model_and_its_part_go_back_to_float32_in_either_order(order):
    model, x = trained()[0], rows()
    models = list(order([model[0], model]))
    amp.initialize(models)
    assert is_all_half(model, lambda: model(x))
    amp.initialize(models, opt_level="O0")
    assert torch.equal(model(x), copy.deepcopy(model)(x))


def test_a_teacher_that_is_frozen_in_bfloat16_keeps_its_dtype():
    x = rows()
    teacher = fxcast.freeze(trained()[0], x, dtype="bfloat16")
    assert fxcast.compare(amp.initialize(teacher), x).dtype == torch.bfloat16


def test_a_gradient_penalty_and_a_retained_graph():
    (model, optimizer), x = trained(), rows(8, requires_grad=True)
    plain = copy.deepcopy(model)
    amp.initialize(model, optimizer)
    for each in (model, plain):
        output = each(x).square().sum()
        penalty = torch.autograd.grad(output, x, create_graph=True)[0].square().sum()
        with amp.scale_loss(output, optimizer) as loss:
            loss.backward(retain_graph=True)
        penalty.backward()
    assert 0 < error(model[0].weight.grad, plain[0].weight.grad) < 1e-2


def test_sparse_and_huge_gradients_are_no_overflow():
    model = nn.Embedding(4, 4, sparse=True)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1e-30))
    before = weights(model)
    with amp.scale_loss(model(torch.tensor([1, 1])).sum() * 1e30, optimizer) as loss:
        loss.backward()
    optimizer.step()
    assert not torch.equal(weights(model), before)


def test_apexs_state_loads_and_is_handed_back():
    amp.initialize(*trained())
    amp.load_state_dict({**APEX_STATE, "loss_scaler1": APEX_STATE["loss_scaler0"]})
    torch.save(amp.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert torch.load(file) == APEX_STATE
    with pytest.raises(RuntimeError, match=r'checkpoint\["amp"\]'):
        amp.load_state_dict({"amp": APEX_STATE})


def test_when_it_is_not_enabled_nothing_changes():
    model, optimizer = trained()
    assert amp.initialize(model, enabled=False) is model
    step(model, optimizer, rows() * torch.nan)
    amp.load_state_dict(APEX_STATE)
    assert weights(model).isnan().any() and fxcast.report().graphs == 0


def test_a_dtype_is_honoured_and_earlier_options_are_kept():
    model = enabled(trained()[0], float_modules="0")
    amp.initialize(model, opt_level="O2", cast_model_type=torch.bfloat16)(rows())
    assert [row.dtype for row in fxcast.report().rows if row.flops] == ["float32", "bfloat16"]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_the_older_interface(is_enabled):
    handle, (model, optimizer) = amp.init(enabled=is_enabled, loss_scale=512), trained()
    assert handle.is_active() == is_enabled
    assert (amp.half_function(torch.neg)(rows()).dtype == torch.float16) == is_enabled
    with handle.scale_loss(model(rows()).sum() * torch.nan, optimizer) as loss:
        loss.backward()
    optimizer.step()
    assert bool(weights(model).isfinite().all()) == is_enabled


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: amp.initialize(*trained(), opt_level="01"), "the letter O"),
        (lambda: amp.initialize(*trained(), loss_scale="big"), "leave it out"),
        (lambda: amp.initialize(*trained(), cast_model_type=torch.float64), "Give torch.float16"),
        (lambda: amp.initialize(*trained(), cast_model_outputs=torch.half), r"write output\.to"),
        (lambda: amp.initialize(*reversed(trained())), "list of modules"),
        (lambda: amp.initialize(trained()[0], "O1"), "list of them"),
        (lambda: amp.init(loss_scale=-1), "positive number"),
        (lambda: amp.init().wrap_optimizer, "Use amp.initialize"),
        (lambda: amp._amp_state, "amp.state_dict"),
        (lambda: amp.autocast, "torch.amp.autocast"),
        (lambda: amp.state_dict(), "call amp.initialize"),
    ],
)
def test_what_cannot_be_honoured_says_what_to_write(call, message):
    with pytest.raises((ValueError, TypeError, AttributeError, RuntimeError), match=message):
        call()
    assert not hasattr(amp, "anything_else")
