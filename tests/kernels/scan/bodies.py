"""Steps for the tests of generated kernels, and a way to run one as a scan without Dynamo."""

import functools
import random

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxcast.ops import scan
from fxcast.ops.scan.joint import Body
from fxcast.ops.scan.step import Settings
from fxcast.runtime.loops import loop
from tests.kernels.native_support import LAYOUTS, laid_out


def register(step, states, rows, constants, is_dynamic=False, inductor=None, **settings):
    """The key of `step`, which gives the next states and then the outputs."""
    first = [*states, *(x[0] for x in rows), *constants]
    with torch.no_grad(), torch.random.fork_rng([]):
        outputs = step(*first)[len(states) :]
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=True), static_shapes=not is_dynamic)
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in (*first, *outputs)]
    fakes = list(map(mode.from_tensor, leaves))
    body = Body(step, fakes[: len(first)], len(states), len(rows), fakes[len(first) :])
    return scan.register(body, functools.partial(loop, step), Settings(inductor, **settings))


def obstacles(key):
    return [step.obstacle for step in scan.passes_of(key) if step.obstacle]


def with_gradients(run, *groups):
    """The results of `run(length, states, rows, constants)`, and then each operand's gradient."""
    results = list(run(len(groups[1][0]), *groups))
    wanted = [x for group in groups for x in group if x.requires_grad]
    recorded = [x for x in results if x.requires_grad]
    if not wanted:
        return results
    grads = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in recorded]
    return [*results, *torch.autograd.grad(recorded, wanted, grads, materialize_grads=True)]


def widened(tensor):
    wide = tensor.detach().double() if tensor.is_floating_point() else tensor
    return wide.requires_grad_(tensor.requires_grad)


def assert_matches_float64(step, *groups, key=None, tolerance=2e-5):
    key = key or register(step, *groups)
    assert not obstacles(key), obstacles(key)
    actual = with_gradients(functools.partial(scan.call, key), *groups)
    wide = (list(map(widened, group)) for group in groups)
    for got, want in zip(actual, with_gradients(functools.partial(loop, step), *wide), strict=True):
        scale = max(1, want.nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(
            got.double(), want.double(), rtol=0, atol=tolerance * scale, equal_nan=True
        )


class Softened(torch.autograd.Function):
    """Its backward is not its forward's derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(-0.5, 0.5)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0].abs()) ** 2


def _heads(x):
    return x.unflatten(-1, (3, -1))


def _outer(a, b):
    return _heads(a)[..., None] * _heads(b)[..., None, :]


def _written(a, b, weight, vector):
    result = a.clone()
    result[:, 1::2] = b[:, 1::2] * 2
    return result


# Each takes two values of `[batch, size]`, a square weight and a vector. 3 divides the size.
PRODUCTS = [
    lambda a, b, weight, vector: a @ weight,
    lambda a, b, weight, vector: F.linear(a, weight, vector) + b,
    lambda a, b, weight, vector: (weight @ a.t()).t(),
    lambda a, b, weight, vector: (torch.stack([a, b], 1) @ weight).sum(1),
    lambda a, b, weight, vector: (a @ weight[:, :2]).tanh() @ weight[:2],
    lambda a, b, weight, vector: (a @ weight).tanh() @ weight.t() + b @ weight,
    lambda a, b, weight, vector: b * (a @ vector)[:, None] / len(vector),
]
OTHERS = [
    lambda a, b, weight, vector: a.sigmoid() * b + vector,
    lambda a, b, weight, vector: torch.lerp(a, b.detach(), vector.sigmoid()),
    lambda a, b, weight, vector: torch.where(a > b + 0.1, a, 0.5 * b).clamp(-1.5, 1),
    lambda a, b, weight, vector: F.gelu(a) - F.silu(b) + F.elu(a * vector),
    lambda a, b, weight, vector: F.softplus(a) * F.leaky_relu(b) + F.hardtanh(a + 0.1),
    lambda a, b, weight, vector: torch.maximum(a, b + 0.1).exp() / (2 + b.square()).sqrt(),
    lambda a, b, weight, vector: F.logsigmoid(a) + torch.logaddexp(a, b).sin(),
    lambda a, b, weight, vector: F.layer_norm(a + vector, vector.shape, vector, vector.cos()),
    lambda a, b, weight, vector: F.rms_norm(b + vector, vector.shape, vector, 1e-3),
    lambda a, b, weight, vector: F.normalize(a + vector, dim=-1) + b.var(-1, keepdim=True),
    lambda a, b, weight, vector: a.softmax(-1) + _heads(b).log_softmax(1).flatten(1) / 4,
    lambda a, b, weight, vector: (a[:, :, None] + weight).logsumexp(1) - 2,
    lambda a, b, weight, vector: (a[:, None] + weight).max(2).values - b.amin(1, keepdim=True),
    lambda a, b, weight, vector: (_outer(a, b) @ _heads(a)[..., None]).flatten(1) / len(vector),
    lambda a, b, weight, vector: (
        torch.einsum("bhij,bhi->bhj", _outer(a, b), _heads(b)).flatten(1) / 9
    ),
    lambda a, b, weight, vector: torch.cat(a.split([1, len(vector) - 1], 1)[::-1], -1),
    lambda a, b, weight, vector: _heads(a).transpose(1, 2).flatten(1) + b.flip(1),
    lambda a, b, weight, vector: F.glu(torch.stack([a, b], 2), 2)[..., 0],
    lambda a, b, weight, vector: F.pad(a, (2, -2), value=0.5) + b.roll(1, 1),
    lambda a, b, weight, vector: Softened.apply(a) * b[:, :1],
    lambda a, b, weight, vector: vector.expand_as(a) + a.size(0) * b / 8,
    _written,
]


def random_step(chance, ops):
    """Two states and a row start the values. Each op adds one, and most of them reach a result."""
    places = [(chance.randrange(i, 3 + i), chance.randrange(3 + i)) for i in range(len(ops))]
    second, output = chance.randrange(3 + len(ops)), chance.randrange(3 + len(ops))

    def step(one, other, total, row, mask, weight, vector):
        values = [one, other, row]
        for op, (a, b) in zip(ops, places, strict=True):
            values.append(op(values[a], values[b], weight, vector))
        one = torch.where(mask, (sum(values[3:]) / len(ops) + row).tanh(), one)
        return one, values[second].tanh(), total + one.square().mean(), values[output] * 1

    return step


def random_case(seed, has_products=None, device="cpu", ops=None):
    """A step with its states, rows and constants, at awkward sizes and strides."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    has_products = chance.random() < 0.6 if has_products is None else has_products
    chosen = chance.sample(OTHERS, chance.randint(2, 4)) + chance.sample(PRODUCTS, 2 * has_products)
    step = random_step(chance, ops or chance.sample(chosen, len(chosen)))
    length, batch, size = (chance.choice(x) for x in [(1, 2, 7), (1, 2, 5, 19), (3, 9, 21, 48, 51)])

    def operand(*shape, scale=1.0):
        tensor = torch.randn(shape).mul(scale).to(device)
        tensor = laid_out(tensor, chance.choice(LAYOUTS)) if shape else tensor
        return tensor.requires_grad_(chance.random() < 0.9)

    states = [operand(batch, size), operand(batch, size), operand()]
    rows = [operand(length, batch, size), torch.rand(length, batch, 1).to(device) < 0.8]
    return step, states, rows, [operand(size, size, scale=size**-0.5), operand(size)]


def randn(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_matches_eager(step, *operands):
    key, found = register(step, *operands), []
    for run in (functools.partial(scan.call, key), functools.partial(loop, step)):
        torch.manual_seed(1)
        found.append([*with_gradients(run, *operands), torch.rand(1)])
    assert not obstacles(key)
    torch.testing.assert_close(*found)
