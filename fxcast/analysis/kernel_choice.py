"""Which kernel runs a product, and in which formats it wants its weights.

On a CPU without half arithmetic a product with a matrix uses fxcast's kernel. Any other product
widens its rounded operands and calls the float32 kernel. Inductor would drop that rounding, so for
it the planner leaves such an op in float32. Where fxcast has bfloat16 dot products, its kernel
outruns torch's, and gets its weights in pairs.
"""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.autocast import Region
from fxcast.analysis.decision import ROUNDED, Kernel, Rewrite
from fxcast.analysis.facts import Facts, Target
from fxcast.analysis.nodes import op_name, value
from fxcast.cells.call import Call
from fxcast.cells.layer import Layer
from fxcast.formats import Flat
from fxcast.kernels.cpu import native
from fxcast.kernels.reference import linear, rnn, sru
from fxcast.ops import dispatch
from fxcast.ops.routes import cuda
from fxcast.policy import lists
from fxcast.runtime.casts import HALF_DTYPES
from fxcast.torch_internals import fakes

_LONG_ATTENTION = 512
"""From this many queries on, torch's backward gains from bfloat16 on Zen 5."""


def _is_slow_in_half(node: Node, dtype: torch.dtype, facts: Facts) -> bool:
    return facts.device_of(node).type == "cpu" and not native.has_half_arithmetic(dtype)


def _outruns_torch(node: Node, dtype: torch.dtype, facts: Facts) -> bool:
    return facts.device_of(node).type == "cpu" and native.outruns_torch(dtype)


def matrix_product(node: Node) -> tuple[Any, Any, Any] | None:
    """`(input, weight, bias)` if a node may multiply by one matrix and add one vector."""
    name, count = op_name(node), len(node.args)
    if name == "linear":
        keywords = ("input", "weight", "bias")
        input, weight, bias = (nodes.argument(node, *pair) for pair in enumerate(keywords))
    elif name in ("matmul", "mm") and count == 2 and "rmatmul" not in nodes.spelling(node):
        (input, weight), bias = node.args, None
    elif name == "addmm" and count == 3 and not node.kwargs:
        bias, input, weight = node.args
    else:
        return None
    fits = getattr(value(weight), "ndim", 2) == 2 and getattr(value(bias), "ndim", 1) == 1
    return (input, weight, bias) if fits else None


def _attends_faster_in_float32(node: Node, facts: Facts) -> bool:
    """On AMD's cores, MKL widens each block of bfloat16 that torch's attention multiplies."""
    if facts.device_of(node).type != "cpu" or not native.multiplies_pairs(facts.policy.dtype):
        return False
    is_trained = any(x.requires_grad for x in nodes.tensors_in(value(node)))
    queries = _shape(nodes.argument(node, 0, "query"), facts)[-2:-1]
    return not is_trained or queries < [_LONG_ATTENTION]


def lacks_kernel(node: Node, facts: Facts) -> bool:
    name, has_ours = op_name(node), facts.policy.kernels
    if name in lists.STOCK_PRODUCTS and _is_slow_in_half(node, facts.policy.dtype, facts):
        return not (has_ours and matrix_product(node))
    return has_ours and name in lists.ATTENTION and _attends_faster_in_float32(node, facts)


def has_no_kernels(device: torch.device) -> bool:
    """A module on the meta device has yet to be given its real one."""
    return device.type != "meta" and dispatch.package("rnn", device.type) == "reference"


def keeps_torchs_rnn(node: Node, facts: Facts) -> bool:
    return op_name(node) != "sru" and has_no_kernels(facts.device_of(node))


def _shape(operand: Any, facts: Facts) -> list[int]:
    """Empty if it is not known."""
    return [fakes.size_hint(size) for size in getattr(facts.example_of(operand), "shape", ())]


def _ours(op: str, layer: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    return Kernel(f"fxcast {dispatch.describe(op, device.type, dtype)}", (op, device.type, layer))


def _for_product(node: Node, dtype: torch.dtype, facts: Facts) -> Kernel:
    """A module from `transform` is rewritten on every device, because it may move."""
    is_slow, product = _is_slow_in_half(node, dtype, facts), matrix_product(node)
    is_ours = _outruns_torch(node, dtype, facts) if product else is_slow
    if not is_ours and facts.target is not Target.MODULE:
        return Kernel()
    if product is None:
        return Kernel(ROUNDED if is_slow else "torch", rewrite=Rewrite.EMULATED)
    is_transposed = op_name(node) == "linear"
    shape = _shape(product[1], facts)[:: -1 if is_transposed else 1]
    layer = linear.label(*shape) if len(shape) == 2 else ""
    kernel = _ours("linear", layer, facts.device_of(node), dtype) if is_ours else Kernel()
    format = native.weight_format(dtype, side=0 if is_transposed else 1)
    formats = (format,) if native.outruns_torch(dtype) else ()
    return kernel._replace(rewrite=Rewrite.MATRIX_PRODUCT, formats=formats)


def _traced_stack(node: Node, dtype: torch.dtype) -> Layer:
    """What a node runs, as far as the choice of a route depends on it."""
    call = recurrences.traced_call(node)
    input, weights = call.steps_first(), [weight.to(dtype) for weight in call.weights]
    batch = input.shape[1] if call.batch_sizes is None else 1
    state = call.cell.zero_state(weights[1], call.layers * call.directions, batch)
    return Layer(call.cell.name, input, call.batch_sizes, state, weights, call.biases, call.layers)


def _with_formats(kernel: Kernel, call: Call, dtype: torch.dtype) -> Kernel:
    known = (
        (call.biases, list),
        (call.rounded, list),
        (call.layers, int),
        (call.bidirectional, bool),
    )
    if not all(isinstance(*pair) for pair in known):
        return kernel
    cells = call.layers * call.directions
    gates = call.cell.weight_gates(projects=len(call.rounded) == 3 * cells) * cells
    depth = 1 if call.train is True and call.dropout else call.layers
    buffer = None if call.is_step else Flat(call.op, call.directions, bool(call.biases), depth)
    formats = tuple(native.weight_format(dtype, gates=x) for x in gates)
    return kernel._replace(formats=formats, buffer=buffer)


def _for_recurrence(node: Node, dtype: torch.dtype, facts: Facts) -> Kernel:
    call, device = recurrences.call_of(node), facts.device_of(node)
    shape = _shape(nodes.nodes_in(call.weights)[0], facts)
    layer = rnn.label(call.cell.name, shape[0] // call.cell.gates) if shape else ""
    kernel = _with_formats(_ours("rnn", layer, device, dtype), call, dtype)
    if not recurrences.is_on_cuda(node):
        return kernel
    is_step = call.batch_sizes is None and statically_known_true(recurrences.steps(node) == 1)
    if is_step and facts.target is Target.INDUCTOR and dtype != torch.float64:
        name, calls = "fxcast cuBLAS and Inductor", ("rnn", device.type, "")
        return kernel._replace(name=name, calls=calls, rewrite=Rewrite.OPENED_STEP)
    return kernel._replace(name=f"fxcast {cuda.describe(_traced_stack(node, dtype))}")


def _for_stored_half(node: Node, facts: Facts) -> Kernel:
    """For a product whose operands the program itself holds in half."""
    given = list(map(facts.example_of, node.all_input_nodes))
    tensors = [x for x in nodes.tensors_in(given) if x.is_floating_point()]
    dtype = tensors[0].dtype if tensors else torch.float32
    if (
        dtype not in HALF_DTYPES
        or not _outruns_torch(node, dtype, facts)
        or any(x.layout != torch.strided or x.is_nested for x in tensors)
        or (len({x.dtype for x in tensors}) > 1 and op_name(node) not in lists.ATTENTION)
        or node.op == "call_module"
        or facts.effects.written_by(node)
        or any(isinstance(x, torch.dtype) for x in nodes.arguments(node).values())
        or facts.regions.get(node, Region("", enabled=False)).enabled
    ):
        return Kernel()
    return _for_product(node, dtype, facts)._replace(formats=())


def choose_kernel(node: Node, is_half: bool, facts: Facts) -> Kernel:
    name = op_name(node)
    if not facts.policy.kernels or facts.has_subclass(node):
        return Kernel()
    if name in lists.STOCK_PRODUCTS:
        return (
            _for_product(node, facts.policy.dtype, facts)
            if is_half
            else _for_stored_half(node, facts)
        )
    if not nodes.is_fxcast_op(node) or keeps_torchs_rnn(node, facts):
        return Kernel()
    dtype = facts.policy.dtype if is_half else facts.dtype_of(node) or torch.float32
    if name == "sru":
        hidden_size = nodes.argument(node, 8, "hidden_size")
        return _ours("sru", sru.label(hidden_size), facts.device_of(node), dtype)
    return _for_recurrence(node, dtype, facts)
