"""Let `torch.onnx.export` take fxcast's programs, with stock layers as ONNX's own ops.

No ATen op leads to ONNX's `RNN`, to a `GRU` of any length, or to an `LSTM` with lengths. The op
that `torch.onnx.ops` offers for that computes nothing in torch, so it cannot be in a program. It
is put in while the exporter runs. Without fxcast, each layer is a `Scan` with the same results.
"""

import contextvars
import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxcast.analysis import nodes
from fxcast.cells.layer import Layer
from fxcast.deploy.exporting.lowering import graph_modules, op_of, replace_ops, widen_batch_norms
from fxcast.deploy.exporting.program import was_built
from fxcast.deploy.exporting.request import Request
from fxcast.diagnose.tracing import as_call
from fxcast.ops import portable
from fxcast.ops.portable import layers
from fxcast.reporting.records import record_of
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import exporting, patches


class _Op(NamedTuple):
    name: str
    gates: tuple[int, ...]
    """torch's, in ONNX's order."""
    activation: str = ""


_OPS = {
    "lstm": _Op("LSTM", (0, 3, 1, 2)),
    "gru": _Op("GRU", (1, 0, 2)),
    "rnn_tanh": _Op("RNN", (0,), "Tanh"),
    "rnn_relu": _Op("RNN", (0,), "Relu"),
}
_SMALLEST_HALVED = 64
"""In elements. The `Cast` of a smaller weight would take more room than it saves."""
_is_transformed = contextvars.ContextVar("is_transformed", default=False)
"""Of the module that is being exported. Its program need not show that."""


def _run_layer(layer: Layer, lengths: Tensor | None) -> Sequence[Tensor]:
    """The op is float32, because ONNX gives its state the type of its weights."""
    op, directions = _OPS.get(layer.kind), layer.directions
    if op is None or layer.projects or layer.state[0].dtype == torch.float64:
        return layers.by_scan(layer, lengths)

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        size = layer.hidden_size
        gates = [x[gate * size : (gate + 1) * size] for x in tensors for gate in op.gates]
        return torch.cat(gates).reshape(directions, -1, *tensors[0].shape[1:]).float()

    operands = [
        layer.input.float(),
        stacked(layer.weights[0::2]),
        stacked(layer.weights[1::2]),
        stacked(layer.biases) if layer.biases else None,
        None if lengths is None else lengths.int(),
        *(part.float() for part in layer.state),
    ]
    attributes: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if op.activation:
        attributes["activations"] = [op.activation] * directions
    if layer.cell.keeps_apart:
        attributes["linear_before_reset"] = 1
    shapes = [(layer.steps, *layer.state[0].shape), *(part.shape for part in layer.state)]
    output, *state = torch.onnx.ops.symbolic_multi_out(
        op.name, operands, attributes, dtypes=[torch.float32] * len(shapes), shapes=shapes
    )
    results = [torch.cat(output.unbind(1), -1), *state]
    return [result.to(layer.input.device) for result in results]


def _call_layer(fields: Sequence[Any], lengths: Tensor | None) -> Sequence[Tensor]:
    return _run_layer(Layer(*fields), lengths)


def _restore_layers(module: GraphModule) -> None:
    """One call in the place of each layer's scans."""
    graph = module.graph
    # The last first, since a layer's input may be the result of the one before.
    for layer, lengths, results in reversed(list(layers.marked_in(graph))):
        for node in list(results.values())[:1]:
            with graph.inserting_before(node):
                call = graph.call_function(_call_layer, (tuple(layer), lengths))
        for index, node in results.items():
            node.target, node.args, node.kwargs = operator.getitem, (call, index), {}
    for node in graph.find_nodes(op="call_function", target=exporting.ASSERT_METADATA):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    module.delete_all_unused_submodules()


def _is_ours(program: ExportedProgram) -> bool:
    graphs = [module.graph for module in graph_modules(program.graph_module)]
    return any(any(map(nodes.is_fxcast_op, x.nodes)) or any(layers.marked_in(x)) for x in graphs)


def _refuse_opened_kernels(program: ExportedProgram) -> None:
    """`run_decompositions` leaves the ops behind fxcast's own, which have no portable form."""
    graphs = (module.graph for module in graph_modules(program.graph_module))
    ops = {op_of(node) for graph in graphs for node in graph.nodes} - {None}
    if opened := sorted(map(str, ops - set(portable.replacements()))):
        raise ValueError(
            f"ONNX has no form of {', '.join(opened)}. Give torch.onnx.export the program from "
            "fxcast.export before run_decompositions, or export with kernels=False"
        )


def _prepare(original: Callable[..., Any], program: ExportedProgram, *args: Any, **kw: Any) -> Any:
    if _is_transformed.get() or _is_ours(program):
        module = copy.deepcopy(program.graph_module)
        for inner in list(graph_modules(module)):
            _restore_layers(inner)
        widen_batch_norms(module)
        replace_ops(module, portable.replacements(_run_layer))
        program = exporting.with_graph(program, module)
    return original(program, *args, **kw)


def _halve_again(model: Any) -> None:
    """ONNX's optimizer widens a half weight for good if it is small."""
    from onnxscript import ir

    for weight in list(model.graph.initializers.values()):
        if weight.dtype != ir.DataType.FLOAT or len(weight.shape) < 2 or weight.is_graph_output():
            continue
        wide = torch.tensor(weight.const_value.numpy())
        exact = (x for x in map(wide.to, HALF_DTYPES) if torch.equal(x.to(wide.dtype), wide))
        if wide.numel() < _SMALLEST_HALVED or (half := next(exact, None)) is None:
            continue
        stored = ir.tensor(half, name=f"{weight.name}_half")
        source = ir.val(stored.name, stored.dtype, half.shape, const_value=stored)
        model.graph.register_initializer(source)
        cast = ir.node("Cast", [source], {"to": weight.dtype}, name=f"{weight.name}_wide")
        model.graph.insert_before(model.graph[0], cast)
        ir.convenience.replace_all_uses_with(weight, cast.outputs[0])
        del model.graph.initializers[weight.name]
        cast.outputs[0].name = weight.name


def _transpose_batches_in_float32(model: Any) -> None:
    """ONNX Runtime 1.32 can crash as it fuses that transpose into a half product with a matrix."""
    from onnxscript import ir

    for product in [x for x in model.graph.all_nodes() if x.op_type == "MatMul"]:
        ranks = {None if x.shape is None else len(x.shape) for x in product.inputs}
        if len(ranks) == 1 and None not in ranks:
            continue
        for operand in product.inputs:
            source = operand.producer()
            if not source or source.op_type != "Transpose" or operand.dtype != ir.DataType.FLOAT16:
                continue
            order = source.attributes.get_ints("perm", ())
            if len(order) > 2 and order[0] == 1:
                wide = ir.node("Cast", source.inputs, {"to": ir.DataType.FLOAT})
                moved = ir.node("Transpose", wide.outputs, {"perm": order})
                half = ir.node("Cast", moved.outputs, {"to": operand.dtype})
                wide.outputs[0].name = f"{operand.name}_source"
                moved.outputs[0].name = f"{operand.name}_wide"
                ir.convenience.replace_nodes_and_values(
                    source.graph, source, [source], [wide, moved, half], [operand], half.outputs
                )


def _forget_origins(model: Any) -> None:
    """A kilobyte for each node, which points into fxcast and not into the user's model."""
    for node in model.graph.all_nodes():
        node.metadata_props.clear()


def _export(original: Callable[..., Any], model: Any, *call: Any, **options: Any) -> Any:
    is_transformed = isinstance(model, nn.Module) and any(map(record_of, graph_modules(model)))
    if isinstance(model, ExportedProgram):
        _refuse_opened_kernels(model)
    token = _is_transformed.set(is_transformed)
    try:
        result = original(model, *call, **options)
    finally:
        _is_transformed.reset(token)
    if is_transformed and (shapes := options.get("dynamic_shapes")):
        # The exporter tries again with a fixed size, if that gets it through.
        request = Request.of(model, as_call(*call), shapes)
        request.check(result.exported_program, [_FIXED_BY_A_TRACE])
    is_our_program = isinstance(model, ExportedProgram) and (was_built(model) or _is_ours(model))
    if is_transformed or is_our_program:
        _transpose_batches_in_float32(result.model)
        _halve_again(result.model)
        _forget_origins(result.model)
    return result


_FIXED_BY_A_TRACE = (
    "A traced graph may hold for one size only. Give torch.onnx.export the program from "
    "fxcast.export(original_model, args, dynamic_shapes=..., kernels=False)."
)


def install() -> None:
    """The patches are made only now: without the `onnxscript` package there is no exporter."""
    patches.install(
        patches.wrapping(
            "torch.onnx: translate fxcast's ops",
            "ONNX needs kernels=False, and gets a Scan for each recurrent layer",
            exporting.ONNX_PREPARATION,
            _prepare,
        ),
        patches.wrapping(
            "torch.onnx: check sizes, and keep weights half",
            "ONNX export of a transformed module may fix a size in silence",
            exporting.ONNX_EXPORT,
            _export,
        ),
    )
