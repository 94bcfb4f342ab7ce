"""Operands for the ops, and their comparison with the float64 reference."""

from unittest import mock

import torch

from fxcast.cells import CELLS
from fxcast.cells.layer import Layer
from fxcast.kernels.reference.rnn import run_layer
from fxcast.kernels.reference.sru import DIFFERENTIABLE, Scan, run_scan
from fxcast.ops import rnn_stack, routes
from fxcast.ops.routes import cuda
from fxcast.ops.sru_scan import sru_scan

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HALVES = DTYPES[1:]


def random(shape, dtype, device, strided=False, scale=1.0):
    """With `strided`, the axes lie in reverse order, with a NaN beside every element."""
    values = (torch.randn(shape) * scale).to(device, dtype)
    if not strided:
        return values
    gaps = values.new_full((*reversed(shape), 2), torch.nan)[..., 1]
    return gaps.permute(*reversed(range(len(shape)))).copy_(values)


def make_layer(
    kind,
    dtype=torch.float16,
    device="cpu",
    *,
    steps=3,
    batch=2,
    size=5,
    directions=1,
    layers=1,
    batch_sizes=None,
    projection=0,
    bias=True,
    strided=False,
    input_dtype=torch.float32,
    state_dtype=torch.float32,
):
    def new(dtype, *shape, scale=1.0):
        return random(shape, dtype, device, strided, scale)

    gates, output_size, input_size = CELLS[kind].gates * size, projection or size, 7
    rows, batch = ((sum(batch_sizes),), batch_sizes[0]) if batch_sizes else ((steps, batch), batch)
    shapes = [
        shape
        for width in [input_size, *[directions * output_size] * (layers - 1)]
        for _ in range(directions)
        for shape in [(gates, width), (gates, output_size), (projection, size)]
        if shape[0]
    ]
    state_sizes = [output_size, size][: 2 if kind == "lstm" else 1]
    layer = Layer(
        kind,
        new(input_dtype, *rows, input_size),
        torch.tensor(batch_sizes) if batch_sizes else None,
        [new(state_dtype, layers * directions, batch, size) for size in state_sizes],
        [new(dtype, *shape, scale=(2 * shape[1]) ** -0.5) for shape in shapes],
        [new(state_dtype, gates) for _ in range(2 * layers * directions if bias else 0)],
        layers,
    )
    if kind == "rnn_relu" and coarsest(layer.tensors()) != torch.float32:
        _keep_from_the_kink(layer)
    return layer


def _keep_from_the_kink(layer):
    """Give each unit's terms one sign, or a rounding could switch its gradient on or off."""
    sign = torch.randn(layer.hidden_size).sign().to(layer.input.device)
    for tensor in layer.tensors():
        tensor.abs_()
    for weight in layer.weights:
        weight.mul_(sign[:, None] / weight.shape[1] ** 0.5)
    for bias in layer.biases:
        bias.mul_(sign)


def make_scan(
    dtype=torch.float16,
    device="cpu",
    *,
    steps=3,
    batch=2,
    size=5,
    directions=1,
    skip="input",
    step_weights=False,
    scale=False,
    dropout=False,
    padding=False,
    tanh=False,
    strided=False,
    state_dtype=torch.float32,
):
    def new(dtype, *shape):
        return random(shape, dtype, device, strided)

    shape = steps, batch, directions, size
    return Scan(
        new(dtype, *shape, 4 if skip == "gate" else 3),
        new(dtype, *shape) if skip == "input" else None,
        new(dtype, *shape, 2) if step_weights else new(state_dtype, 2, *shape[2:]),
        new(state_dtype, 2, *shape[2:]),
        new(state_dtype, *shape[1:]),
        new(state_dtype, 1) if scale else None,
        new(state_dtype, *shape[1:]) if dropout else None,
        (torch.rand(batch, steps) < 0.3).to(device).t() if padding else None,
        tanh,
    )


def leaves_of(tensors):
    return [None if x is None else x.detach().requires_grad_() for x in tensors]


def trainable(layer):
    """The layer with float32 leaves for weights. The op reads the original ones as `rounded`."""
    wide = layer._replace(weights=[weight.float() for weight in layer.weights])
    return wide.with_tensors(leaves_of(wide.tensors()))


def run_op(layer, rounded):
    return rnn_stack.run(layer, rounded)


def takes(route, layer):
    return cuda.describe(layer) == cuda.ROUTES[route].route.name


def assert_close(found, expected, dtype):
    """Bound the worst and the RMS error by a few roundings to `dtype`, on the tensor's scale."""
    assert len(found) == len(expected)
    rounding = max(torch.finfo(dtype).eps, 1e-6)
    for index, (tensor, exact) in enumerate(zip(found, expected, strict=True)):
        assert tensor.shape == exact.shape
        if exact.numel():
            error = tensor.detach().cpu().double() - exact.detach().cpu()
            floor = 0.25  # Operands are of order 1, so a smaller result comes from cancellation.
            worst = error.abs().max() / exact.abs().max().clamp(min=floor).item()
            rms = (
                error.square().mean().sqrt() / exact.square().mean().sqrt().clamp(min=floor).item()
            )
            assert worst <= 6 * rounding and rms <= 3 * rounding, (index, worst, rms)


def _compare(run, reference, operands, dtype, strided):
    exact = leaves_of([None if x is None else x.cpu().double() for x in operands])
    results, expected = run(operands), reference(exact)
    assert_close(results, expected, dtype)
    with torch.no_grad():
        assert_close(run(operands), expected, dtype)
    grads = [random(x.shape, x.dtype, x.device, strided) for x in results]
    wanted = [index for index, x in enumerate(operands) if x is not None and x.requires_grad]
    assert_close(
        torch.autograd.grad(results, [operands[index] for index in wanted], grads),
        torch.autograd.grad(
            expected, [exact[index] for index in wanted], [grad.cpu().double() for grad in grads]
        ),
        dtype,
    )


def coarsest(tensors):
    dtypes = {x.dtype for x in tensors if x is not None and x.is_floating_point()}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def compare_layer(layer, frozen=()):
    """Check training and inference. `frozen` indexes the tensors that get no gradient."""
    operands = trainable(layer).tensors()
    for index in frozen:
        operands[index].requires_grad_(False)
    precision = coarsest(layer.tensors())
    if precision == torch.float32 and layer.input.is_cuda and takes("cudnn", layer):
        precision = torch.float16  # cuDNN multiplies in TF32, which has as many digits.
    _compare(
        lambda tensors: run_op(layer.with_tensors(tensors), layer.weights),
        lambda tensors: run_layer(layer.with_tensors(tensors)),
        operands,
        precision,
        strided=not layer.input.is_contiguous(),
    )


def compare_after_reuse(layer):
    """Do as a compiler may: give backward equal copies, and overwrite all that forward saw."""
    exact, leaves = trainable(layer), trainable(layer)
    expected = torch.autograd.grad([x.sum() for x in run_layer(exact)], exact.tensors())

    def copy_all_but_the_token(tensor):
        return tensor.detach() if tensor.numel() == 1 else tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(copy_all_but_the_token, lambda tensor: tensor):
        results = run_op(leaves, layer.weights)
    losses = [result.sum() for result in results]
    for tensor in (*leaves.tensors(), *layer.weights, *results):
        tensor.data.fill_(torch.nan)
    with mock.patch.object(routes, "run_both_ways", side_effect=AssertionError("no tape")):
        found = torch.autograd.grad(losses, leaves.tensors())
    assert_close(found, expected, torch.float16)


def compare_scan(scan, half_output=True):
    constants = scan[DIFFERENTIABLE:]
    on_cpu = [x.cpu() if isinstance(x, torch.Tensor) else x for x in constants]
    _compare(
        lambda tensors: sru_scan(*tensors, *constants, half_output, False)[:2],
        lambda tensors: run_scan(Scan(*tensors, *on_cpu)),
        leaves_of(scan[:DIFFERENTIABLE]),
        coarsest(scan[:DIFFERENTIABLE]),
        strided=not scan.gates.is_contiguous(),
    )
