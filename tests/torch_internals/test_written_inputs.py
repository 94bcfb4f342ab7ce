"""Under Inductor, a forward may write to the model's tensors, or assign to their `data`."""

import copy

import pytest
import torch
from torch import nn

from tests.marks import slow
from tests.programs import compiled, error, inductor, net


def stacks_its_state(self, x):
    h, outputs = self.h, []
    for step in x:
        h = self.mix(torch.cat([step, h], -1)).tanh()
        outputs.append(h)
    self.h.data = h.data
    return self.fc(torch.stack(outputs))


def rescales_by_the_old_state(self, x):
    old = self.h.data
    self.h.data = self.h / 2 + x.detach().abs().mean(0)
    self.other.data = self.other.data * old / self.h
    return self.fc(x)


def swaps(self, x):
    self.h.data, self.other.data = self.other.data, self.h.data
    return self.fc(x) + self.h


def keeps_the_state_before(self, x):
    self.other.data = self.h.data
    self.h.data = (output := self.fc(x) + self.h)[0].data
    return output.tanh()


def divides_by_a_clone(self, x):
    output = self.fc(x) / self.h.clone()
    self.h.mul_(3)
    return output


def multiplies_by_a_root(self, x):
    output = self.fc(x) * self.h.sqrt()
    self.h.add_(output.detach().abs().mean(0))
    return output


def steps_with_parts_of_a_clone(self, x):
    gains, h = self.h.clone().t().chunk(2), x[0]
    for step in x:
        h = self.fc(h * gains[1][0, :, None] + step).tanh()
    self.h.copy_(h.detach())
    return h


def augments_data(self, x):
    self.fc.weight.data *= self.fc.weight.data > 0
    self.h.data *= 0.9
    self.h.data += x.detach().mean(0)
    self.other.data = self.other.data.clamp_(max=1)
    return self.fc(x) + self.h


def shifts_by_copies(self, x):
    output = self.fc(x) + self.h - self.other
    self.other.copy_(self.h)
    self.h.copy_(output[0].detach())
    return output


def shifts_by_a_clone(self, x):
    output = self.fc(x) + self.h - self.other
    self.other.data = self.h.clone()
    self.h[:] = output[0].detach()
    return output


def assigns_what_backward_reads(self, x):
    output = (self.fc(x) * self.h).tanh()
    self.h.data = self.h / 2
    return output


class NotesPeak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, peaks):
        ctx.save_for_backward(peaks)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0][1].copy_(grad.abs().amax((0, 1)))
        return grad * 2, None


def writes_in_backward_too(self, x):
    self.h[0] = (output := self.fc(x)).detach().abs().amax((0, 1))
    return NotesPeak.apply(output, self.h)


def rotates_data(self, x):
    self.h.data @= self.square / 4
    return self.fc(x) + self.h


def transposes_data_in_place(self, x):
    self.square.data = self.square.data.mul_(2).t_()
    return self.fc(x) * self.square[0]


def restrides_data_in_place(self, x):
    self.square.data = torch.as_strided_(self.square.data, (16, 16), (1, 16))
    return self.fc(x) * self.square[0]


def restores_data(self, x):
    kept = self.h.data
    self.h.data = self.other * 2
    output = self.fc(x) + self.h
    self.h.data = kept
    return output


PROGRAMS = [
    stacks_its_state,
    rescales_by_the_old_state,
    swaps,
    keeps_the_state_before,
    divides_by_a_clone,
    multiplies_by_a_root,
    steps_with_parts_of_a_clone,
    augments_data,
    shifts_by_copies,
    shifts_by_a_clone,
    assigns_what_backward_reads,
    writes_in_backward_too,
]


def assert_as_in_float64(forward, wrap, lengths):
    buffers = {name: torch.rand(3, 16) + 0.5 for name in ("h", "other")}
    model = net(forward, mix=nn.Linear(32, 16), square=torch.randn(16, 16), **buffers)
    reference, call = copy.deepcopy(model).double(), wrap(model)
    for length in lengths:
        x = torch.randn(length, 3, 16)
        found, expected = call(x), reference(x.double())
        assert 0 < error(found, expected) < 2e-3
        for output in (found, expected):
            output.square().sum().backward()
        assert error(model.fc.weight.grad, reference.fc.weight.grad) < 3e-3
        for name, tensor in model.state_dict().items():
            assert error(tensor, reference.state_dict()[name]) < 2e-3, name


@pytest.mark.parametrize("lengths", [(2, 2), slow((6, 19, 7))])
@pytest.mark.parametrize("forward", PROGRAMS)
def test_results_states_and_gradients_are_those_of_eager_code(forward, lengths):
    assert_as_in_float64(forward, inductor, lengths)


@pytest.mark.parametrize(
    "forward", [rotates_data, transposes_data_in_place, restrides_data_in_place, restores_data]
)
def test_an_assignment_that_changes_something_stays(forward):
    assert_as_in_float64(forward, compiled, (2, 2))


def test_a_weight_that_is_clamped_after_a_scan_gets_the_gradient_of_that_scan():
    def forward(self, x):
        output = x[0]
        for step in x:
            output = self.gain * output + (self.fc(output) + step).tanh()
        if self.clamps:
            self.gain.data.clamp_(0, 0.5)
        return output

    model, x = net(forward, gain=nn.Parameter(torch.rand(16))), torch.randn(6, 3, 16)
    reference = copy.deepcopy(model).double()
    model.clamps, reference.clamps = True, False
    inductor(model)(x).sum().backward()
    reference(x.double()).sum().backward()
    assert error(model.gain.grad, reference.gain.grad) < 3e-3
    assert torch.equal(model.gain.double(), reference.gain.clamp(0, 0.5))


def test_backward_reads_the_old_values_of_a_column_of_an_overwritten_argument():
    def forward(self, x, gains):
        gain, h = gains.clone()[:3, :1], x[0]
        for step in x:
            h = self.fc(h * gain + step).tanh()
        gains.mul_(3)
        return h

    model, x, gains = net(forward), torch.randn(6, 3, 16), torch.rand(16, 16, requires_grad=True)
    reference = copy.deepcopy(model).double()
    inductor(model)(x, gains.clone()).sum().backward()
    reference(x.double(), gains.double()).sum().backward()
    assert error(model.fc.weight.grad, reference.fc.weight.grad) < 3e-3


def test_a_float_that_grows_by_the_length_is_not_taken_from_the_cache():
    def forward(self, x):
        self.count = self.count + len(x)
        return self.fc(x) / self.count

    model, counts = net(forward), []
    model.count, call = 0.5, inductor(model)
    for length in (6, 19, 19, 19):
        call(torch.randn(length, 16))
        counts.append(model.count)
    assert counts == [6.5, 25.5, 44.5, 63.5]
