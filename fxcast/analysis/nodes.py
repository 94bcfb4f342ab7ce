"""Questions about a single node, whichever tracer made it."""

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fxcast.errors import is_library_file, is_own_file
from fxcast.policy import lists, names
from fxcast.runtime.loops import loop
from fxcast.torch_internals import aten, nn_modules

_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*\n?(?!\s*File ")(.*)')
_NUMPY_KEYWORDS = {"dim": ("axis",), "input": ("x", "a", "x1"), "other": ("x2",)}
"""Other names that torch's built-in functions take for an argument."""
CHILD = "fxcast_child"
"""In a node's `meta`: the child of its module that it belongs to, though none was called."""


def is_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method", "call_module")


def attribute(node: Node) -> Any:
    """What a `get_attr` or `call_module` node refers to."""
    return functools.reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def spelling(node: Node) -> str:
    if node.op == "call_module":
        module = attribute(node)
        name = names.of_module(type(module))
        return f"{name} (hooked)" if nn_modules.has_hooks(module) else name
    if node.target is getattr:
        return str(node.args[1])
    if node.op == "call_method" and not hasattr(Tensor, str(node.target)):
        return f"object.{node.target}"
    return names.spelling(node.target)


def op_name(node: Node) -> str:
    """The name under which the lists know a call. Empty for other nodes."""
    cached = node.meta.get("fxcast_op")
    if cached is None:
        cached = node.meta["fxcast_op"] = names.canonical(spelling(node)) if is_call(node) else ""
    return cached


def stands_for(node: Node) -> tuple[str, ...]:
    """A node's op, and the user's ops that a pass rewrote into it."""
    return (op_name(node), *node.meta.get("fxcast_part_of", ()))


def pinned_as(node: Node) -> str:
    """The op that a pin names. A cell is opened in a long loop, and is one op in a short one."""
    cells = (op for op in stands_for(node) if op in lists.RECURRENT)
    return next(cells, op_name(node)) if op_name(node) in lists.PRODUCTS else op_name(node)


def base(node: Node, views: frozenset[str] = lists.VIEWS) -> Node:
    """The node, or what it is a view of."""
    while op_name(node) in views and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _called_before_export(node: Node) -> str:
    return names.canonical(node.meta.get("torch_fn", ("", ""))[1].rpartition(".")[2])


def _before_export(node: Node) -> str:
    """The product that Dynamo would have shown, where `torch.export` has opened it."""
    if op_name(node) not in lists.PRODUCTS:
        return op_name(node)
    called = _called_before_export(node)
    if called == "multi_head_attention_forward" and op_name(node) in lists.MATMULS:
        has_weight = any(base(x).op == "get_attr" for x in node.all_input_nodes)
        return "linear" if has_weight else "matmul"
    if "baddbmm" in stands_for(node)[1:]:  # Attention's scores, which a pass took the mask from.
        return "matmul"
    return called if called in lists.PRODUCTS else op_name(node)


def _before_dispatch(node: Node) -> list[str]:
    """The ops that may be behind one of ATen's, of which `make_fx` keeps no other trace."""
    name = op_name(node)
    if name == "convolution" and (rank := getattr(value(node), "ndim", 0)):
        return [f"conv{'_transpose' if argument(node, 6, 'transposed') else ''}{rank - 2}d"]
    if name not in ("addmm", "bmm", "mm") or not aten.operator_name(node.target):
        return []
    weight = argument(node, 2 if name == "addmm" else 1, "mat2")
    is_linear = isinstance(weight, Node) and op_name(weight) == "t"
    return ["linear"] * is_linear + ["matmul"] * (name != "addmm")


def names_for_pins(node: Node) -> list[str]:
    return list(dict.fromkeys([op_name(node), pinned_as(node), _before_export(node)]))


def names_for_lists(node: Node) -> list[str]:
    """Each name under which a policy's blacklist may mean a node."""
    found = list(stands_for(node))
    if op_name(node) in lists.PRODUCTS:
        called = _called_before_export(node)
        found += [called, _before_export(node)] if called else _before_dispatch(node)
    return found + ["convolution"] * (op_name(node) in lists.CONVOLUTIONS)


def is_fxcast_op(node: Node) -> bool:
    return (aten.operator_name(node.target) or "").startswith("fxcast::")


def value(node: Any) -> Any:
    """The fake value that was traced for a node, or None."""
    if not isinstance(node, Node):
        return None
    return node.meta.get("example_value", node.meta.get("val"))


def tensors_in(traced: Any) -> Iterator[Tensor]:
    if isinstance(traced, Tensor):
        yield traced
    elif isinstance(traced, tuple | list):
        for item in traced:
            yield from tensors_in(item)


def may_be_floating(node: Node) -> bool:
    traced = value(node)
    return traced is None or any(tensor.is_floating_point() for tensor in tensors_in(traced))


def is_complex(node: Node) -> bool:
    return any(tensor.is_complex() for tensor in tensors_in(value(node)))


def nodes_in(argument: Any) -> list[Node]:
    if isinstance(argument, Node):
        return [argument]
    found: list[Node] = []
    map_arg(argument, found.append)
    return found


def value_operands(node: Node) -> list[Node]:
    """The operands whose values matter, not just their shape or dtype."""
    name = op_name(node)
    if name in lists.QUERIES or name == "dtype" or name.endswith("_like") or name[:4] == "new_":
        return []
    return node.all_input_nodes[: 1 if name in lists.LIKE_ANOTHER else None]


def addend(product: Node) -> Any:
    """The argument that a product adds to its result, or None."""
    name = op_name(product)
    if name in ("addbmm", "addmm", "addmv", "addr", "baddbmm"):
        return None if product.kwargs.get("beta") == 0 else argument(product, 0, "input")
    return argument(product, 2, "bias") if name == "linear" or name in lists.CONVOLUTIONS else None


def constants_in(argument: Any) -> Iterator[Any]:
    if isinstance(argument, tuple | list):
        for item in argument:
            yield from constants_in(item)
    elif not isinstance(argument, Node):
        yield argument


def arguments(node: Node) -> dict[int | str, Any]:
    """Arguments by position or keyword."""
    return dict([*enumerate(node.args), *node.kwargs.items()])


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    spellings = (keyword, *_NUMPY_KEYWORDS.get(keyword, ()))
    return next((node.kwargs[key] for key in spellings if key in node.kwargs), default)


@functools.cache
def position_of(function: Any, keyword: str) -> int | None:
    """Where a Python function takes an argument."""
    parameters = (
        list(inspect.signature(function).parameters) if inspect.isfunction(function) else []
    )
    return parameters.index(keyword) if keyword in parameters else None


def option(node: Node, keyword: str) -> Any:
    """An option of a module, or an argument of a Python function. None if it is not given."""
    if node.op == "call_module":
        return getattr(attribute(node), keyword, None)
    position = position_of(node.target, keyword) if inspect.isfunction(node.target) else None
    return node.kwargs.get(keyword) if position is None else argument(node, position, keyword)


def bodies(node: Node) -> list[Node]:
    """The `get_attr` nodes of the subgraphs that a higher-order op or a loop calls."""
    if not aten.is_higher_order(node.target) and node.target is not loop:
        return []
    attributes = (operand for operand in node.all_input_nodes if operand.op == "get_attr")
    return [operand for operand in attributes if isinstance(attribute(operand), GraphModule)]


def calls_of_bodies(graph: Graph) -> list[Node]:
    """Those that run a planned body at most once: checkpoints, branches and the like."""
    repeating = lists.ops("loop map_impl scan while_loop")
    once = lists.WITH_PLANNED_BODIES - repeating
    return [node for node in graph.nodes if op_name(node) in once]


def operands_of_body(call: Node, body: Graph, last: list[Node] | None = None) -> dict[Node, Node]:
    """By its placeholder. They are the last of the call's, after such as a predicate."""
    if last is None:
        attributes = bodies(call)
        last = [x for x in nodes_in(call.args) if x not in attributes]
    placeholders = [node for node in body.nodes if node.op == "placeholder"]
    return dict(zip(reversed(placeholders), reversed(last), strict=False))


def is_parameter(node: Node, tensors: dict[Node, Tensor]) -> bool:
    return isinstance(tensors.get(node), nn.Parameter)


def device_of(node: Node) -> torch.device | None:
    """Where a node ran, or where its operands are."""
    for candidate in (node, *node.all_input_nodes):
        for tensor in tensors_in(value(candidate)):
            return tensor.device
    return None


def source(node: Node) -> tuple[str, str]:
    """The `file:line` and the text of the user's innermost line that made a node."""
    return (_sources(node.meta.get("stack_trace") or "") or [("", "")])[-1]


def source_lines(node: Node) -> list[str]:
    """The text of each of the user's lines that led to a node, the innermost last."""
    return [code for _, code in _sources(node.meta.get("stack_trace") or "")]


@functools.lru_cache(maxsize=4096)
def _sources(stack_trace: str) -> list[tuple[str, str]]:
    frames = _FRAME.findall(stack_trace)
    # A pin may record the text, and would not outlive a change to one of our own lines.
    return [
        (f"{file}:{line}", "" if is_own_file(file) else code.strip())
        for file, line, code in [x for x in frames if not is_library_file(x[0])] or frames
    ]


def named_arguments(node: Node, overload: str = "default") -> dict[str, Any]:
    """Every argument of a Python function or an ATen op by name, defaults included."""
    if inspect.isfunction(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)
    schema = aten.operator_schema(getattr(getattr(torch.ops.aten, spelling(node)), overload))
    assert schema is not None
    return {
        parameter.name: argument(node, position, parameter.name, parameter.default_value)
        for position, parameter in enumerate(schema.arguments)
    }


def substitute(user: Node, old: Node, new: Any) -> None:
    """Like `replace_input_with`, but `new` may be any argument, such as a tuple of nodes."""
    user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: new if x is old else x)
