import pytest
import torch

from fxcast.ops.scan.small_convolutions import DECOMPOSITIONS

forward, backward = DECOMPOSITIONS.items()


def options(padding, stride=1, dilation=1, is_transposed=False, groups=1):
    rank = len(padding)
    return [stride] * rank, padding, [dilation] * rank, is_transposed, [0] * rank, groups


@pytest.mark.parametrize(
    ("kernel", "padding"), [([3], [1]), ([4], [0]), ([3, 2], [2, 0]), ([1, 3, 2], [0, 1, 1])]
)
def test_they_give_torchs_results(kernel, padding):
    shapes = (2, 3, *range(5, 5 + len(kernel))), (4, 3, *kernel), (4,)
    input, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    want, got = (op(input, weight, bias, *options(padding)) for op in forward)
    torch.testing.assert_close(got, want, check_stride=True)
    grad = torch.randn_like(want)
    want, got = (op(grad, input, weight, [4], *options(padding), [True] * 3) for op in backward)
    torch.testing.assert_close(got, want, check_stride=True)


@pytest.mark.parametrize(
    "changes",
    [{"stride": 2}, {"dilation": 2}, {"is_transposed": True}, {"groups": 2}, {"padding": [3]}],
)
def test_they_decline_other_kinds(changes):
    input, weight = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    given = options(**{"padding": [1], **changes})
    assert forward[1](input, weight, None, *given) is NotImplemented
