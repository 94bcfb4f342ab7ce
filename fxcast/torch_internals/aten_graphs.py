"""Trace a function to a graph of ATen ops, and have Inductor compile such a graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.traceback import preserve_node_meta
from torch.utils.checkpoint import CheckpointPolicy

from fxcast.torch_internals import aten, dispatcher, fakes, modes, patches

Decompositions = dict[Any, Callable[..., Any]]

# Up to torch 2.13, loops fused that way can share one row's buffer between the rows of a vector.
_SEPARATE_LOOPS = patches.wrapping(
    "Inductor: keep a step's outer loops apart",
    "a compiled step with reductions over transposed operands can give wrong results",
    "torch._inductor.codegen.cpp:CppScheduling.can_fuse_vertical_outer_loop",
    lambda original, scheduling, first, second: False,
)


def _writes(module: GraphModule) -> bool:
    schemas = (aten.operator_schema(node.target) for node in module.graph.nodes)
    return any(schema.is_mutable for schema in schemas if schema)


@contextlib.contextmanager
def _tracing(args: Sequence[Any]) -> Iterator[None]:
    mode = fakes.fake_mode_of(next(x for x in args if isinstance(x, Tensor)))
    assert mode is not None
    assert mode.shape_env is not None
    with (
        mode,
        fakes.keeping_sizes_symbolic(),
        fakes.without_saved_tensor_hooks(),
        mode.shape_env.ignore_fresh_unbacked_symbols(),
    ):
        yield


def trace(function: Callable[..., Any], args: Sequence[Any]) -> GraphModule:
    """What `function` does to fake tensors, as a graph in which no op writes to an operand."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    versions = [x._version for x in tensors]
    with _tracing(args):
        module = make_fx(function)(*args)
        if versions != [x._version for x in tensors]:
            raise NotImplementedError("it writes to an argument")
        if _writes(module):
            functional = dispatch_functionalize(Interpreter(module).run, FunctionalTensorMode())
            with torch.no_grad(), preserve_node_meta():
                module = make_fx(functional)(*args)
    return module


def is_recomputed(node: Node) -> bool:
    """Whether a traced node is in an activation checkpoint, and its policy does not save it."""
    policy = node.meta.get("recompute")
    return policy in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def decompositions(is_wanted: Callable[[object], bool]) -> Decompositions:
    """torch's own, of every op that draws no random numbers."""
    table = torch._decomp.decomposition_table.items()
    seeded = torch.Tag.nondeterministic_seeded
    return {
        op: rule for op, rule in table if is_wanted(op) and seeded not in getattr(op, "tags", ())
    }


def decompose(module: GraphModule, table: Decompositions) -> GraphModule:
    """Of a graph with traced values. `origin_of` tells where each new node came from."""
    given = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    for node in module.graph.nodes:
        node.meta["custom"] = {"origin": origin_of(node)}
    with _tracing(given), torch.no_grad(), dispatcher.without_autocast(), preserve_node_meta():
        args = [torch.empty_like(x) if isinstance(x, Tensor) else x for x in given]
        return make_fx(Interpreter(module).run, table)(*args)


def origin_of(node: Node) -> str | None:
    return node.meta.get("custom", {}).get("origin") or aten.operator_name(node.target)


@contextlib.contextmanager
def _marked_as_compiling() -> Iterator[None]:
    """Or before torch 2.15, another thread's compiled call would take it that FX is tracing it."""
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling


@contextlib.contextmanager
def _apart_from_running_code(options: dict[str, Any]) -> Iterator[None]:
    from torch._dynamo import convert_frame, utils
    from torch._inductor import config

    # Without AOTAutograd before it, Inductor leaves random numbers to ATen.
    overrides = {"fallback_random": True, "triton.cudagraphs": False, "cpp_wrapper": False}
    with (
        convert_frame.compile_lock,
        _marked_as_compiling(),
        modes.without_dispatch_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._PreserveDispatchKeyGuard(),
        torch.inference_mode(False),
        torch.no_grad(),
        utils.preserve_rng_state(),
        utils.get_metrics_context(),
        config.patch(options | overrides),
        _SEPARATE_LOOPS.held(),
    ):
        yield


class Compiled:
    """Inductor's code for a function of ATen ops, without the wrappers that surround each call.

    `make_examples` gets a symbol for each of `sizes`, and gives the function's fake arguments.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        sizes: Sequence[int],
        make_examples: Callable[[Sequence[Any]], Sequence[Any]],
        options: dict[str, Any],
        opened: Decompositions,
    ) -> None:
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.virtualized import V

        self._shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)
        context = torch._guards.TracingContext(mode)
        with _apart_from_running_code(options), torch._guards.tracing(context):
            symbols = [self._symbol(index, size) for index, size in enumerate(sizes)]
            self._symbols = list(map(fakes.expression, symbols))
            with mode, fakes.keeping_sizes_symbolic():
                self.examples = examples = make_examples(symbols)
                decomposed = make_fx(function, {**select_decomp_table(), **opened})(*examples)
            output = decomposed.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
            with V.set_fake_mode(mode):
                compiled = compile_fx_inner(decomposed, examples, is_inference=True)
            self._guards = fakes.guards_of(self._shapes, symbols)
        self.call: Callable[[list[Any]], Any] = compiled.current_callable  # type: ignore[attr-defined]

    def _symbol(self, index: int, size: int) -> Any:
        source = torch._dynamo.source.LocalSource(f"size{index}")
        symbol = self._shapes.create_symbol(
            size, source, DimDynamic.DYNAMIC, positive=size >= 0 or None
        )
        return self._shapes.create_symintnode(symbol, hint=size, source=source)

    def serves(self, sizes: Sequence[int]) -> bool:
        return not self._guards or self._shapes.evaluate_guards_expression(self._guards, sizes)

    def at(self, sizes: Sequence[int], shape: Sequence[Any]) -> tuple[Any, ...]:
        """What the shape of one of the examples is in a call with `sizes`."""
        known = dict(zip(self._symbols, sizes, strict=True))
        found = map(fakes.expression, shape)
        return tuple(x if isinstance(x, int) else fakes.substitute(x, known) for x in found)
