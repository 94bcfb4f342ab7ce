"""Tell which weights were rounded, from results alone."""

import torch
from torch.utils._pytree import tree_leaves

import fxcast


def enabled(model, compiler="eager", **options):
    return fxcast.enable(model, compiler=compiler, **options)


def matrices(model):
    return {name: x for name, x in model.named_parameters() if x.dim() > 1}


def ignores_last_bits(call, weights):
    """Whether `call` gives the same bits once `weights` change by less than half can hold."""

    def result():
        torch.manual_seed(1)
        return [x.detach().clone() for x in tree_leaves(call()) if isinstance(x, torch.Tensor)]

    with torch.no_grad():
        for weight in weights:
            weight.copy_(weight.half())
    before = result()
    with torch.no_grad():
        for weight in weights:
            weight.mul_(1 + 2.0**-13 * torch.rand_like(weight))
    assert before
    return all(map(torch.equal, before, result()))


def in_float32(model, call):
    """The names of the matrices that `call` reads in float32."""
    return {name for name, x in matrices(model).items() if not ignores_last_bits(call, [x])}


def is_all_half(model, call):
    """Of the weights that `call` reads, and it must read one."""
    weights = list(matrices(model).values())
    if not ignores_last_bits(call, weights):
        return False
    with torch.no_grad():
        before = tree_leaves(call())[0].clone()
        for weight in weights:
            weight.mul_(1.01)
        return not torch.equal(before, tree_leaves(call())[0])
