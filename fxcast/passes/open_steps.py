"""Let Inductor see into each single step on CUDA.

As an op, a step must round its operands in launches of its own, and pays for a call into Python.
Opened, it is two products and one fused kernel, as in ATen. On a CPU the op is the faster.
"""

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.analysis import sequences
from fxcast.analysis.nodes import op_name, value
from fxcast.passes.context import Context, Target
from fxcast.passes.lower import CELL_KINDS
from fxcast.runtime import steps


def open_steps(graph: Graph, context: Context) -> None:
    if context.target is not Target.INDUCTOR:
        return
    for node in context.walk(x for x, family in context.kernels.items() if family == "rnn"):
        name = op_name(node)
        if not sequences.is_on_cuda(node) or value(node.args[0]).dtype == torch.float64:
            continue
        if name in CELL_KINDS:
            node.target, node.args = steps.cell, (*node.args, CELL_KINDS[name])
        elif node.args[1] is None and statically_known_true(sequences.steps(node) == 1):
            node.target, node.args = steps.sequence, (*node.args, name)
        else:
            continue
        context.kernels[node] = "opened"
