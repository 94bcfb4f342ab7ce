"""Note the constants of a step that are only ever the matrix of a product.

Backward then computes no gradient for them in its steps. It stacks the inputs of those products
and the gradients of their results, and multiplies the two once.
"""

from torch.fx import Graph, Node

from fxcast.analysis.effects import has_function_transform
from fxcast.analysis.kernel_choice import matrix_product
from fxcast.analysis.loops import Group
from fxcast.analysis.nodes import value
from fxcast.passes.context import Context

_PRODUCTS = "fxcast_products"


def _is_matrix_of(weight: Node, node: Node, context: Context) -> bool:
    if (product := matrix_product(node)) is None or "out" in node.kwargs:
        return False
    input, matrix, _ = product
    # After a write, the values and the gradient would be those of another tensor.
    is_written = context.effects.is_written(node) or context.effects.is_written(input)
    return matrix is weight and input is not weight and not is_written


def deferred_products(placeholder: Node) -> list[Node]:
    return placeholder.meta.get(_PRODUCTS, [])


def defer_weight_gradients(graph: Graph, context: Context) -> None:
    # A transform's tensors end with it, and a tangent's product is in no node.
    if context.loop is None or not context.exact or has_function_transform(graph):
        return
    for weight in context.walk(context.loop.operands(Group.CONSTANTS)):
        if all(_is_matrix_of(weight, user, context) for user in weight.users):
            if weight.users and value(weight).is_floating_point():
                weight.meta[_PRODUCTS] = list(weight.users)
