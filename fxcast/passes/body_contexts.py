"""Each subgraph goes through the passes on its own, knowing what the graph around it gives it."""

from torch.fx import GraphModule, Node

from fxcast.analysis import nodes, weight_casts
from fxcast.analysis.autocast import Region
from fxcast.analysis.loops import Group, Loop, is_loop
from fxcast.passes.context import Context
from fxcast.passes.own_bodies import MOVE
from fxcast.policy import lists
from fxcast.torch_internals import fx_graphs


def body_contexts(outer: Context) -> list[Context]:
    """A context for a copy of each subgraph, which takes the original's place in `outer`."""
    contexts: dict[str, Context] = {}
    transformed = outer.inside_function_transforms()
    for node in outer.plan:
        if nodes.op_name(node) not in lists.WITH_PLANNED_BODIES:
            continue
        for attribute in nodes.bodies(node):
            name = str(attribute.target)
            if name not in contexts and "." not in name:
                contexts[name] = _body_context(node, nodes.attribute(attribute), outer)
                contexts[name].is_transformed = node in transformed
                setattr(outer.module, name, contexts[name].module)
    return list(contexts.values())


def _body_context(call: Node, body: GraphModule, outer: Context) -> Context:
    module = fx_graphs.copy_graph_module(body)
    scopes = outer.scopes.moved(call.meta[MOVE]) if MOVE in call.meta else outer.scopes
    context = Context(module, outer.policy, outer.target, scopes, outer.exact, tensors={})
    context.outer, context.trains, context.region = outer, outer.trains, outer.regions.get(call)
    if nodes.op_name(call) == "wrap_with_autocast":
        context.region = Region(str(call.args[0]), bool(call.args[2]))
    constants = None
    if is_loop(call):
        # A state or a row is another tensor at each step.
        context.loop = Loop(call)
        constants = list(context.loop.operands(Group.CONSTANTS).values())
    takes_copies = weight_casts.passes_copies_on(call)
    for inner, operand in nodes.operands_of_body(call, module.graph, constants).items():
        if takes_copies:
            weight_casts.follow_into_body(operand, inner, outer, context)
        if operand in outer.fixed:
            context.fixed.add(inner)
        if operand in outer.tensors:
            context.tensors[inner] = outer.tensors[operand]
    return context
