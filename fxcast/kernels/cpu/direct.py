"""An op's arguments, handed straight to C++: choosing a route takes as long as a small kernel runs.

Each function takes what compiled code gives an op, checked, and says whether it served the call.
One that does not, or that raises, leaves the call to the op's usual route.
"""

from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.kernels.cpu.linear import LEAST_BLAS_SIZE, prefers_blas_if_large
from fxcast.kernels.cpu.native import library


def matmul(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor) -> bool:
    if prefers_blas_if_large(right) and out.numel() >= LEAST_BLAS_SIZE**2:
        return False
    library().matmul(left, right, bias, out)
    return True


def rnn_step(
    results: Tensors,
    kind: str,
    input: Tensor,
    state: Tensors,
    weights: Tensors,
    biases: Tensors,
    rounded: Tensors,
) -> bool:
    # The output of a step is its hidden state.
    library().rnn_forward(kind, input, biases, results[0], results, None, None, state, rounded)
    return True


def rnn_layer(
    results: Tensors,
    kind: str,
    input: Tensor,
    batch_sizes: Tensor | None,
    state: Tensors,
    weights: Tensors,
    biases: Tensors,
    rounded: Tensors,
    train: bool,
) -> bool:
    if batch_sizes is not None or not input.size(0):  # The op checks such lengths as it runs.
        return False
    saved = results[-1] if train else None
    library().rnn_forward(
        kind, input, biases, results[0], results[1:-1], saved, None, state, rounded
    )
    return True
