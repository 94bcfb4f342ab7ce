"""What `torch.export` and `torch.onnx` keep to themselves."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree

from fxcast.torch_internals import fakes, modes, patches, regions

flatten = _pytree.tree_flatten
leaves = _pytree.tree_leaves
unflatten = _pytree.tree_unflatten
check = torch._check
is_fake = torch._subclasses.fake_tensor.is_fake

ONNX_EXPORTER = "torch.onnx._internal.exporter._core"
ONNX_EXPORT = f"{ONNX_EXPORTER}.export"
ONNX_PREPARATION = f"{ONNX_EXPORTER}._prepare_exported_program_for_export"
EXPORTER = "torch.export._trace"
EXPORT = f"{EXPORTER}._export"
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
_TRACER: Any = torch._C._parse_dispatch_key("Tracer")


def is_called_by_jit_trace() -> bool:
    """For a `__torch_dispatch__`, around which the tracer has put its state aside."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return torch._C._dispatch_tls_is_dispatch_key_included(_TRACER)


def attributes_read() -> set[tuple[int, str]]:
    """Those on which, or on whose absence, the graph in compilation depends: owner's `id`, name."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output, read = InstructionTranslator.current_tx().output, set()
    for guard in output.guards:
        source: Any = guard.originating_source
        sought = getattr(guard.create_fn, "keywords", {}).get("attr")
        if name := sought or getattr(source, "member", None):
            read.add((id(regions.value_at(source if sought else source.base)), name))
    return read


def check_values(holds: Tensor, message: str) -> None:
    """An assertion that stays in the graph."""
    torch._assert_async(holds, message)


def _symbols_of(operands: Sequence[Any]) -> list[torch.SymInt]:
    """Inductor sizes a scan's outputs from the symbols that it finds among its operands."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None:
        return []
    sizes = (size for x in operands for size in getattr(x, "shape", [x]))
    wanted = {x for n in sizes if isinstance(n, torch.SymInt) for x in n.node.expr.free_symbols}
    traced = mode.tracer.sympy_expr_tracker.values()
    found = {x.value.node.expr: x.value for x in traced if x.value.node.expr in wanted}
    return list(found.values())  # type: ignore[arg-type]


def scan(
    step: Callable[..., Sequence[Tensor]],
    states: Sequence[Tensor],
    rows: Sequence[Tensor],
    constants: Sequence[Any],
) -> Sequence[Tensor]:
    """torch's `scan` op, without the call of Dynamo that its front end makes.

    `step` is as for `runtime.loops.loop`, and closes over no tensor or size. The op refuses
    aliases, and Inductor wants a state's strides to stay as they are. Hence the copies.
    """
    from torch._higher_order_ops.scan import scan_op

    def dense(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x.clone(memory_format=torch.contiguous_format) for x in tensors]

    count, seen = len(states) + len(rows) + len(constants), set()

    def unshared(operand: Any) -> Any:
        if not isinstance(operand, Tensor):
            return operand
        is_shared = (memory := StorageWeakRef(operand.untyped_storage())) in seen
        seen.add(memory)
        return operand.clone() if is_shared else operand

    return scan_op(
        lambda *args: dense(step(*args[:count])),
        dense(states),
        list(map(unshared, rows)),
        (*map(unshared, constants), *_symbols_of([*states, *rows, *constants])),
    )


def requested_shapes(
    model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any
) -> list[tuple[str, Any, Any]]:
    """The name of each tensor or int among the arguments, itself, and its part of the shapes."""
    from torch.export import dynamic_shapes as shapes

    named, found = shapes._combine_args(model, args, kwargs), []

    def note(path: Any, value: Any, spec: Any) -> None:
        found.append((f"{path[0].key}{_pytree.keystr(path[1:])}", value, spec))

    if dynamic_shapes:
        if not isinstance(dynamic_shapes, dict):
            if len(dynamic_shapes) != len(named):
                raise ValueError(
                    f"dynamic_shapes has {len(dynamic_shapes)} entries for the arguments "
                    f"{list(named)}. Give one for each, with None for one that is static"
                )
            dynamic_shapes = dict(zip(named, dynamic_shapes, strict=True))
        shapes._tree_map_with_path(note, named, dynamic_shapes, tree_name="inputs")
    return found


def keep_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


@contextlib.contextmanager
def _exporting(is_set: bool) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        patches.replace(undo, torch.compiler, "_is_exporting_flag", is_set)
        yield


@contextlib.contextmanager
def dynamo_as_for_export() -> Iterator[None]:
    """Only marked sizes are dynamic, sizes may depend on data, and code hears of an export."""
    from torch._dynamo.output_graph import SubgraphTracer
    from torch.export._trace import DEFAULT_EXPORT_DYNAMO_CONFIG, _ignore_backend_decomps

    settings = torch._dynamo.config.patch(
        assume_static_by_default=True,
        automatic_dynamic_shapes=False,
        capture_dynamic_output_shape_ops=True,
        capture_scalar_outputs=True,
        do_not_emit_runtime_asserts=True,
        reorderable_logging_functions=DEFAULT_EXPORT_DYNAMO_CONFIG.reorderable_logging_functions,
        specialize_float=True,
        specialize_int=True,
        suppress_errors=False,
    )
    create = SubgraphTracer.create_graph_input

    def create_with_sizes(*args: Any, **kwargs: Any) -> Any:
        """In an export Dynamo makes no inputs of an input's sizes, and a loop needs them."""
        with _exporting(False):
            return create(*args, **kwargs)

    # The choice of a convolution's library would guard on the batch.
    with settings, _ignore_backend_decomps(), _exporting(True), contextlib.ExitStack() as undo:
        patches.replace(undo, SubgraphTracer, "create_graph_input", create_with_sizes)
        yield


@contextlib.contextmanager
def modes_closed_on_error() -> Iterator[None]:
    """A graph opens and closes a mode by two plain calls, so an error between them leaves it on."""
    transforms, level = _functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    autocasts = modes.autocast_depth()
    with contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            undo.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        undo.callback(torch._C._set_fwd_grad_enabled, torch._C._is_fwd_grad_enabled())
        try:
            yield
        except BaseException:
            _functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
            if level < 0:
                with contextlib.suppress(RuntimeError):  # Nothing tells whether one is open.
                    torch._C._exit_dual_level(level=0)
                forward_ad._current_level = level
            if allows_hooks:
                torch._C._autograd._saved_tensors_hooks_enable()
            for _ in range(modes.autocast_depth() - autocasts):
                torch.autocast_decrement_nesting()
            raise


def ones_like_any_size(is_set: bool) -> Any:
    """A size of 1 stays symbolic, and no check of strides adds a guard like `steps - 1 != 1`."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=is_set)  # type: ignore[attr-defined]


def is_dynamo_disabled() -> bool:
    return torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


def dynamo_error() -> type[Exception]:
    return torch._dynamo.exc.TorchDynamoException


def is_about_constraints(error: Exception) -> bool:
    kind = getattr(error, "error_type", None)
    return kind is torch._dynamo.exc.UserErrorType.CONSTRAINT_VIOLATION


def guards_on(sizes: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """What a trace took for granted of these sizes, as a test of others.

    The test takes the symbols of another trace too, which then takes the same for granted.
    """
    places = [place for place, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
    if not places:
        return lambda others: True
    shapes = sizes[places[0]].node.shape_env
    code = fakes.guards_of(shapes, [sizes[x] for x in places])
    # Dynamo knows a symbol to be at least 2. A program is taken to hold for 0 and 1 as well.
    code = re.sub(r"(?<=\()2 <= L\['t\d+'\](?= and |\))", "True", code)

    def holds(others: Sequence[Any]) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            operands = [others[x] for x in places]
            return bool(not code or shapes.evaluate_guards_expression(code, operands))
        return False

    return holds


def sizes_at(sizes: Sequence[Any], symbols: Sequence[Any], value: int) -> list[int]:
    """A trace's sizes if these symbols had this value, and the others those of the example."""
    nodes = [x.node for x in sizes if isinstance(x, torch.SymInt)]
    values = {x.expr: x.hint for x in nodes if x.expr.is_Symbol} | dict.fromkeys(symbols, value)
    return [int(x.node.expr.subs(values)) if isinstance(x, torch.SymInt) else x for x in sizes]


def with_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """A program with the same signature, whose graph may call any function until it is retraced."""
    result = copy.copy(program)
    result._graph_module = module
    return result


def make_persistent_as(module: torch.nn.Module, original: torch.nn.Module) -> None:
    module._non_persistent_buffers_set = set(original._non_persistent_buffers_set)
