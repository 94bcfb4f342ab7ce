"""Have `torch.export` trace a finished graph, under the model's own signature and names."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fxcast.analysis import effects, nodes, replanning
from fxcast.deploy.exporting.lowering import graph_modules
from fxcast.deploy.exporting.request import GuardError, Request
from fxcast.deploy.exporting.tracing import Argument, Result, Traced
from fxcast.errors import summary
from fxcast.torch_internals import exporting, fakes, fx_graphs

_MARK = "fxcast_export"


def _fill(shell: nn.Module, model: nn.Module, dtypes: Mapping[Tensor, torch.dtype]) -> None:
    """Give `shell` a copy of each of the model's tensors, under the same name. Ties are kept."""
    copies: dict[Tensor, Any] = {}

    def copy(tensor: Tensor) -> Any:
        if tensor not in copies:
            new = tensor.detach().to(dtypes.get(tensor, tensor.dtype), copy=True)
            copies[tensor] = nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
        return copies[tensor]

    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, own = path.rpartition(".")
        if path:
            shell.get_submodule(parent).add_module(own, nn.Module())
        twin = shell.get_submodule(path)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            twin.register_parameter(name, copy(parameter))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            twin.register_buffer(name, copy(buffer))
        exporting.make_persistent_as(twin, module)


def _shell(request: Request, traced: Traced, dtypes: Mapping[Tensor, torch.dtype]) -> nn.Module:
    """A module that looks like the model from outside, and runs the graph."""
    model = request.model
    names = {x: name for name, x in (*model.named_parameters(), *model.named_buffers())}
    sources = (*traced.inputs, *traced.outputs, *traced.assignments.values())
    others = {x: x.detach().clone() for x in sources if torch.is_tensor(x) and x not in names}

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        leaves = exporting.leaves((args, {key: kwargs[key] for key in request.call.kwargs}))
        if not traced.guard([free.size_in(leaves) for free in request.free]):
            raise AssertionError("the example does not meet the guards of its own trace")

        def read(source: Any) -> Any:
            if isinstance(source, Argument):
                leaf = leaves[source.leaf]
                return leaf if source.dimension is None else leaf.shape[source.dimension]
            if isinstance(source, Result):
                return results[source.index]
            if isinstance(source, Tensor) and source in names:
                owner, _, name = names[source].rpartition(".")
                return getattr(self.get_submodule(owner), name)
            return others[source] if isinstance(source, Tensor) else source

        results = fx_graphs.call_quietly(traced.module, *map(read, traced.inputs))
        outputs = list(map(read, traced.outputs))
        if traced.assignments:
            # What is returned or assigned may be a view of a buffer that is about to be written.
            outputs = [x.clone() if isinstance(x, Tensor) else x for x in outputs]
            for name, new in [(name, read(x).clone()) for name, x in traced.assignments.items()]:
                self.get_buffer(name).copy_(new)
        return exporting.unflatten(outputs, traced.structure)

    parameters = inspect.signature(model.forward).parameters.values()
    first = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([first, *parameters])
    kind = type(model)
    shell = type(kind.__name__, (nn.Module,), {"forward": forward, "__module__": kind.__module__})()
    _fill(shell, model, dtypes)
    return shell


def _spell_out(literal: Node) -> Node:
    """Ops that make a tensor which a step wrote as numbers. A saved step can hold no constant."""
    tensor, graph = nodes.attribute(literal.all_input_nodes[0]), literal.graph
    mode: Any = fakes.fake_mode_of(nodes.value(literal))
    aten, numbers = torch.ops.aten, tensor.flatten().tolist()

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(op, args, kwargs)
        node.meta = {**literal.meta, "val": op(*map_arg(args, nodes.value), **kwargs)}
        return node

    with mode, graph.inserting_before(literal):
        like = {"dtype": tensor.dtype, "device": tensor.device}
        items = [call(aten.full.default, [min(1, len(numbers))], x, **like) for x in numbers or [0]]
        return call(aten.view.default, call(aten.cat.default, items), list(tensor.shape))


def _tidy(program: ExportedProgram) -> None:
    """Drop what `tracing` kept alive, and the stack traces, which show only this module."""
    for module in graph_modules(program.graph_module):
        graph = module.graph
        for node in list(graph.nodes):
            node.meta.pop("stack_trace", None)
            if node.target is torch.ops.aten.detach.default and not node.users:
                graph.erase_node(node)
            elif node.target is torch.ops.aten.lift_fresh_copy.default:
                if (constant := node.all_input_nodes[0]).op == "get_attr":
                    node.replace_all_uses_with(_spell_out(node))
                    graph.erase_node(node)
                    graph.erase_node(constant)
                    delattr(module, str(constant.target))
        module.recompile()


def _mark(program: ExportedProgram) -> None:
    """On a node, because that survives a save."""
    for node in [x for x in program.graph.nodes if nodes.is_call(x)][:1]:
        node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


def was_built(program: ExportedProgram) -> bool:
    return any(_MARK in node.meta.get("custom", {}) for node in program.graph.nodes)


def _refuse_dual_levels(graphs: Sequence[Graph]) -> None:
    """A program enters one where fxcast's ops cannot see it, and they would drop the tangents."""
    if any(
        nodes.op_name(x) == "_make_dual" for graph in graphs for x in effects.outside_jvp(graph)
    ):
        raise ValueError(
            "export cannot keep the tangents of a forward_ad.dual_level() block. Use "
            "torch.func.jvp in its place, or use torch.compile"
        )


def build(
    request: Request, traced: Traced, dtypes: Mapping[Tensor, torch.dtype]
) -> ExportedProgram:
    graphs = [module.graph for module in graph_modules(traced.module)]
    _refuse_dual_levels(graphs)
    has_transform = any(map(effects.has_function_transform, graphs))
    try:
        with torch.inference_mode(False), torch.no_grad():
            program = request.export(_shell(request, traced, dtypes), traced.notes)
        if has_transform and any(map(exporting.is_fake, program.constants.values())):
            raise RuntimeError("the program would hold tensors that have no values")
    except Exception as error:
        if isinstance(error, GuardError) or not has_transform:
            raise
        raise RuntimeError(
            f"torch.export could not trace this model, which uses torch.func ({summary(error)}). "
            "Take the transform out of its forward, or use torch.compile"
        ) from error
    request.check(program, traced.notes)
    _tidy(program)
    _mark(program)
    replanning.mark_as_planned(program.graph_module)
    return program
