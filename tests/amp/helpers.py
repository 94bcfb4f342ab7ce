import torch

HALF, FLOAT = torch.float16, torch.float32
# Every product of these overflows float16, and only float16.
X = torch.full((4, 4), 200.0)


def compiled(function, compiler="eager", **keywords):
    return torch.compile(function, backend="fxcast", options={"compiler": compiler}, **keywords)
