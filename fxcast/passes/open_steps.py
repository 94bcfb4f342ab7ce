"""Let Inductor see into each single step on CUDA.

As an op, a step must round its operands in launches of its own, and pays for a call into Python.
Opened, it is two products and one fused kernel, as in ATen. On a CPU the op is the faster.
"""

from torch.fx import Graph

from fxcast.analysis.decision import Rewrite
from fxcast.analysis.nodes import op_name
from fxcast.passes.context import Context
from fxcast.runtime import steps


def open_steps(graph: Graph, context: Context) -> None:
    for node in context.walk(context.plan):
        if context.plan[node].kernel.rewrite is Rewrite.OPENED_STEP:
            node.target, node.args = steps.opened, (op_name(node), *node.args)
