"""The checks that the other tests lean on can fail."""

import pytest
import torch

from tests.capture.helpers import assert_near
from tests.programs import assert_same_program, error, net, rows


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(torch.nan, -torch.inf), (torch.inf, -torch.inf), (torch.nan, 1.0), (1.0, torch.inf)],
)
def test_error_tells_nan_and_the_infinities_apart(actual, expected):
    with pytest.raises(AssertionError):
        error(torch.tensor([1.0, actual]), torch.tensor([1.0, expected]))


def test_error_is_that_of_the_finite_values():
    assert error(*(torch.tensor([x, torch.nan, -torch.inf]) for x in (3.0, 2.0))) == 0.5


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda h, x: h.detach(), lambda h, x: h),
        (lambda h, x: h.detach() + x, lambda h, x: h + x),
        (lambda h, x: h + x, lambda h, x: h.detach() + x),
        (lambda h, x: h.detach() + 0 * h, lambda h, x: h + 0 * h),
    ],
)
def test_a_dropped_or_an_added_detach_is_another_program(right, wrong):
    def with_the_fault(model, args):
        return lambda x: wrong(model.fc(x), x)

    model = net(lambda self, x: right(self.fc(x), x))
    with pytest.raises(AssertionError):
        assert_same_program(model, (rows(requires_grad=True),), with_the_fault)


def test_small_values_must_agree_too():
    with pytest.raises(AssertionError):
        assert_near([torch.zeros(3)], [torch.full((3,), 1e-4)])
