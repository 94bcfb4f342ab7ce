"""Programs that are hard on a float16 backward, and their gradients' error against float32."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.programs import error, net

SIZES = (1e-15, 1.0, 1e9)


def gradients(function, model, args, size=1.0):
    model.zero_grad()
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    torch.manual_seed(1)
    outputs = function(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(2)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs)
    (loss * size).backward()
    leaves = [*model.named_parameters(), *enumerate(args)]
    return {name: x.grad / size for name, x in leaves if x.grad is not None and x.grad.any()}


def worst_error(model, args, wrap, sizes=SIZES, **options):
    expected, wrapped = gradients(model, model, args), wrap(model, args, **options)
    errors = []
    for size in sizes:
        actual = gradients(wrapped, model, args, size)
        errors += [error(actual.get(key, x * 0), x) for key, x in expected.items()]
    return max(errors)


def layers(count):
    return nn.Sequential(*(x for _ in range(count) for x in (nn.Linear(16, 16), nn.GELU())))


def growing():
    stack = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5)))
    for layer in stack:
        layer.weight.data *= 8
    return stack


def residual(self, x):
    x = self.fc(x)
    for _ in range(3):
        x = x + self.other(F.gelu(x))
    return self.fc(x)


def two_heads(self, x):
    trunk = torch.tanh(self.fc(x))
    return self.large(trunk), self.small(trunk) * 1e-6


def split_heads(self, x):
    large, small = self.fc(x).chunk(2, 0)
    return self.large(F.gelu(large)), self.small(F.gelu(small)) * 1e-6


def attention(self, x):
    query, key, value = self.qkv(x).view(1, 4, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
    mixed = F.scaled_dot_product_attention(query, key, value, self.mask)
    return self.fc(mixed.transpose(1, 2).reshape(4, 16))


def handwritten_attention(self, x):
    query, key = self.fc(x).view(2, 2, 16), self.other(x).view(2, 2, 16)
    return torch.einsum("bij,bjk->bik", (query @ key.mT).softmax(-1), key)


def convolutions(self, x):
    x = self.norm(self.conv(x.view(4, 4, 4)))
    return self.fc(self.up(F.avg_pool1d(F.silu(x), 2)).flatten(1))


def recurrent(self, x):
    return self.other(self.rnn(self.fc(x).view(2, 2, 16))[0])


def cell_loop(self, x):
    hidden = x
    for _ in range(3):
        hidden = torch.tanh(self.cell(self.fc(hidden), hidden))
    return hidden


def written(self, x):
    hidden = self.rnn(self.fc(x))[0] * 1
    hidden[0] = self.fc(x)[1]
    return self.fc(self.fc(hidden).mul_(2))


def other():
    return {"other": nn.Linear(16, 16)}


def heads():
    return {"large": nn.Linear(16, 16), "small": nn.Linear(16, 16)}


PROGRAMS = {
    "deep": lambda: layers(24),
    "growing": growing,
    "loss inside": lambda: net(lambda self, x: self.fc(self.fc(x)).square().mean() * 1e-9),
    "residual": lambda: net(residual, **other()),
    "two heads": lambda: net(two_heads, **heads()),
    "split heads": lambda: net(split_heads, **heads()),
    "tied": lambda: net(lambda self, x: F.gelu(self.fc(x)) @ self.fc.weight + self.fc(x)),
    "broadcast": lambda: net(lambda self, x: self.fc(self.fc(x) + self.fc(x[:1]))),
    "joined": lambda: net(lambda self, x: self.fc(torch.cat([self.fc(x), self.fc(x).tanh()]))),
    "attention": lambda: net(
        attention, qkv=nn.Linear(16, 48, bias=False), mask=nn.Parameter(torch.randn(4, 4))
    ),
    "handwritten attention": lambda: net(handwritten_attention, **other()),
    "convolutions": lambda: net(
        convolutions,
        conv=nn.Conv1d(4, 4, 3, padding=1, bias=False),
        norm=nn.BatchNorm1d(4),
        up=nn.ConvTranspose1d(4, 4, 2, 2),
    ),
    "lstm": lambda: net(recurrent, rnn=nn.LSTM(16, 16, 2), **other()),
    "cell loop": lambda: net(cell_loop, cell=nn.GRUCell(16, 16)),
}
