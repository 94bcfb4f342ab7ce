"""Compile with fxcast's backend, keep the graphs, and compare with float64 torch."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from fxcast.backend import fxcast

# Weights and inputs are rounded to float16, whose unit roundoff is 2**-11.
TOLERANCE = 4e-3


class Compiled:
    """A compiled model, with the graphs that reached the compiler."""

    def __init__(self, model, compiler="aot_eager", fullgraph=True, dynamic=None, **options):
        self.graphs = []

        def record(graph, inputs, **kwargs):
            compiled = torch._dynamo.lookup_backend(compiler)(graph, inputs)
            self.graphs.append(graph)
            return compiled

        options = {"compiler": record, **options}
        self.call = torch.compile(
            model, backend=fxcast, fullgraph=fullgraph, dynamic=dynamic, options=options
        )

    def __call__(self, *args, **kwargs):
        return self.call(*args, **kwargs)

    def count(self, op):
        """How many nodes call `torch.ops.fxcast.<op>`, in all graphs and their bodies."""
        return sum(
            str(node.target) == f"fxcast.{op}.default"
            for graph in self.graphs
            for module in graph.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        )


def map_floats(function, tree):
    def convert(value):
        if isinstance(value, PackedSequence):
            return PackedSequence(function(value.data), *value[1:])
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return function(value) if is_float else value

    return pytree.tree_map(convert, tree, is_leaf=lambda value: isinstance(value, PackedSequence))


def results_and_gradients(call, model, args, dtype=torch.float32):
    args = map_floats(lambda x: x.detach().to(dtype).requires_grad_(x.requires_grad), args)
    results = pytree.tree_leaves(call(*args))
    leaves = [*pytree.tree_leaves(args), *model.parameters()]
    leaves = [leaf for leaf in leaves if getattr(leaf, "requires_grad", False)]
    outputs = [result for result in results if getattr(result, "requires_grad", False)]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
    return [*results, *torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)]


def assert_near(found, expected, tolerance=TOLERANCE):
    """Floats agree to `tolerance` of the largest value. The rest is equal."""
    for value, wanted in zip(found, expected, strict=True):
        if isinstance(wanted, torch.Tensor) and wanted.is_floating_point():
            assert value.dtype == torch.float32
            scale = wanted.abs().max().item() if wanted.numel() else 0.0
            torch.testing.assert_close(
                value.double(), wanted.double(), rtol=0, atol=tolerance * scale
            )
        else:
            torch.testing.assert_close(value, wanted)


def assert_matches_torch(compiled, model, *args, reference=None, tolerance=TOLERANCE):
    reference = (reference or copy.deepcopy(model)).double()
    torch.manual_seed(2)
    found = results_and_gradients(compiled, model, args)
    torch.manual_seed(2)
    assert_near(found, results_and_gradients(reference, reference, args, torch.float64), tolerance)


class Wrapper(torch.nn.Module):
    """A model whose forward is `function(module, *args)`."""

    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *args):
        return self.function(self.module, *args)
