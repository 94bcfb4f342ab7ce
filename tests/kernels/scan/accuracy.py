"""Each of a generator's ops against float64, at special values and over five decades."""

import math

import torch

from fxcast.kernels.scan import pointwise
from fxcast.ops import scan
from tests.kernels.scan.bodies import obstacles, register

SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    2.5,
    1e-40,
    1e-10,
    88.5,
    -100,
    3e38,
    math.inf,
    -math.inf,
    math.nan,
]
BINARY = "add sub mul div maximum minimum pow atan2 fmod eq ne lt le gt ge".split()  # noqa: SIM905
BINARY += [
    "logical_and",
    "logical_or",
    "logical_xor",
    "copysign",
    "hypot",
    "fmax",
    "fmin",
    "remainder",
]


def assert_ops_match_torch(device, samples, rtol):
    unary = [x for x in pointwise.OPS if x not in (*BINARY, "where") and hasattr(torch, x)]
    functions = {name: lambda a, b, name=name: getattr(torch, name)(a) for name in unary}
    functions |= {name: getattr(torch, name) for name in BINARY}
    functions |= {
        "where": lambda a, b: torch.where(a > b, a, b),
        "frexp": lambda a, b: a.frexp().exponent * a.isfinite() + a.frexp().mantissa,
        "float16": lambda a, b: a.half(),
        "bfloat16": lambda a, b: a.bfloat16(),
        "amax": lambda a, b: a.amax(1),
        "amin": lambda a, b: b.amin(1),
        "sum": lambda a, b: a.abs().sum(1),
    }

    def step(h, a, b):
        return h, *(function(a * h, b * h) for function in functions.values())

    rows, lanes = torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL * 2)[:21]
    special = torch.stack(torch.broadcast_tensors(rows, lanes))
    scales = torch.logspace(-3, 2, samples * len(SPECIAL)).view(samples, -1, 1)
    spread = torch.randn(2, samples, len(SPECIAL), 21) * scales
    a, b = torch.cat([torch.stack([special, special.flip(0)]), spread], 1).to(device)
    operands = [torch.ones_like(a[0])], [a, b], []
    key = register(step, *operands)
    assert not obstacles(key)
    for name, got in zip(functions, scan.call(key, len(a), *operands)[1:], strict=True):
        want = functions[name](a.double().flatten(0, 1), b.double().flatten(0, 1)).to(got.dtype)
        torch.testing.assert_close(
            got.flatten(0, 1),
            want,
            rtol=rtol,
            atol=1e-37,
            equal_nan=True,
            msg=f"{name}: {{}}".format,
        )
