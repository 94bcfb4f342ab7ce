"""A model as one graph, whose inputs are its arguments and its weights.

Dynamo traces it as for the backend, because that is what keeps a loop's length free. Its graph is
never run. What Dynamo cannot trace, `torch.export` often can, by running the Python code.
"""

import contextlib
import dataclasses
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from fxcast.analysis import nodes
from fxcast.capture import sequences
from fxcast.cells import CELLS
from fxcast.deploy.exporting import reminders
from fxcast.deploy.exporting.attributes import Attributes
from fxcast.deploy.exporting.request import Request
from fxcast.deploy.exporting.sizes import is_fixed, traced_arguments
from fxcast.diagnose.snapshot import Snapshot
from fxcast.errors import warn
from fxcast.reporting import unrolled
from fxcast.torch_internals import exporting, fx_graphs
from fxcast.torch_internals.fakes import size_hint


class Argument(NamedTuple):
    """One of the leaves of the model's arguments, or its size along a dimension."""

    leaf: int
    dimension: int | None = None


@dataclasses.dataclass(frozen=True)
class Result:
    """One of the graph's outputs."""

    index: int


@dataclasses.dataclass
class Traced:
    """A source is an `Argument`, a `Result`, one of the model's tensors, or a constant."""

    module: GraphModule
    examples: list[Any]
    inputs: list[Any]
    """The source of each of the graph's."""
    outputs: list[Any]
    """The source of each leaf of the model's result."""
    structure: Any
    assignments: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The source of each buffer that the model replaces."""
    guard: Callable[[Sequence[Any]], bool] = lambda sizes: True
    """What the graph takes for granted of the free sizes."""
    notes: Sequence[str] = ()


class _Number(int):
    """An output that is a size, with an identity of its own."""


class _Recorder:
    """A backend that keeps the graph, and gives empty stand-ins for its outputs."""

    def __init__(self, request: Request) -> None:
        from fxcast import backend

        self.compiler_fn = backend.fxcast  # By which the capture hooks know a backend.
        self.request = request
        self.outputs: list[Any] = []
        self.output_nodes: dict[int, Node] = {}
        """By the `id` of each output."""

    def __call__(self, gm: GraphModule, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
        self.module, self.examples = fx_graphs.copy_graph_module(gm), list(examples)
        placeholders = gm.graph.find_nodes(op="placeholder")
        fakes = {id(x): nodes.value(node) for x, node in zip(examples, placeholders, strict=True)}
        self.fakes = [fakes.get(id(leaf), leaf) for leaf in self.request.leaves]
        self.guard = exporting.guards_on([x.size_in(self.fakes) for x in self.request.free])
        self.attributes_read = exporting.attributes_read()
        for node in nodes.nodes_in(self.module.graph.output_node().args):
            is_tensor = isinstance(nodes.value(node), Tensor)
            self.outputs.append(torch.empty(0) if is_tensor else _Number())
            self.output_nodes[id(self.outputs[-1])] = node
        return lambda *inputs: tuple(self.outputs)

    def sources(self, values: Sequence[Any]) -> list[Any]:
        leaves = enumerate(self.request.leaves)
        known: dict[int, Any] = {id(x): Argument(i) for i, x in leaves if isinstance(x, Tensor)}
        known |= {id(output): Result(index) for index, output in enumerate(self.outputs)}
        sizes = {
            str(free.size_in(self.fakes)): Argument(free.leaf, free.dimension)
            for free in self.request.free
        }

        def source(value: Any) -> Any:
            if isinstance(value, torch.SymInt):
                return int(value) if is_fixed(value) else sizes[str(value)]
            return known.get(id(value), value)

        return list(map(source, values))


def _call(model: Any, args: Any, kwargs: Any, tensors: list[Tensor], leaves_of: Any) -> Any:
    """Dynamo leaves out of its graph an input that is unused, and a size that is only returned."""
    kept = [tensor.detach() for tensor in tensors]
    result = model(*args, **kwargs)
    return result, [x * 1 for x in leaves_of(result) if type(x) is int], kept


@contextlib.contextmanager
def _undone_afterwards(request: Request) -> Iterator[None]:
    snapshot, is_fast = Snapshot(keeps_weights=False), torch.backends.mha.get_fastpath_enabled()
    snapshot.add([request.model, request.call], depth=4)
    # The fast path of a transformer's layer is one op, which hides its products.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad(), reminders.silenced():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fast)
        snapshot.restore()


def _record(recorder: _Recorder, keeps_ones: bool) -> tuple[list[Any], Any]:
    """The leaves of the model's result, and its structure."""
    from fxcast.torch_internals.isolation import isolated

    request, leaves = recorder.request, recorder.request.leaves
    for leaf, dimension, *_ in request.free:
        exporting.keep_dynamic(leaves[leaf], dimension % leaves[leaf].dim())
    # Dynamo imports the module of any other globals than the first frame's, and a script has none.
    scope = getattr(type(request.model).forward, "__globals__", globals())
    function = types.FunctionType(_call.__code__, scope)
    compiled = torch.compile(function, backend=recorder, fullgraph=True)
    tensors = list(nodes.tensors_in(leaves))
    with (
        isolated(recorder, is_forced=False),  # A forced backend would allow graph breaks.
        exporting.dynamo_as_for_export(),
        exporting.ones_like_any_size(keeps_ones),
    ):
        result, numbers, _ = compiled(request.model, *request.call, tensors, exporting.leaves)
    outputs, structure = exporting.flatten(result)
    return [numbers.pop(0) if type(x) in (int, _Number) else x for x in outputs], structure


def _check_replacement(name: str, buffer: Tensor, new: Tensor) -> None:
    """Before `torch.export` runs: in torch 2.11 an error there leaves a hook on all buffers."""
    shape = list(map(size_hint, new.shape))
    is_one_value = buffer.numel() == math.prod(shape) == 1 and len(shape) <= buffer.dim()
    if shape != list(buffer.shape) and not is_one_value:
        raise ValueError(
            f"the model replaces the buffer {name}, of shape {list(buffer.shape)}, by a value of "
            f"shape {shape}, but a program's buffer keeps its shape. Call the model once before "
            "you export it, or pass the state in and out"
        )


def _by_dynamo(request: Request, recorder: _Recorder, keeps_ones: bool) -> Traced:
    model = request.model
    buffers, attributes = dict(model.named_buffers(remove_duplicate=False)), Attributes(model)
    with _undone_afterwards(request):
        outputs, structure = _record(recorder, keeps_ones)
        attributes.warn_of_lost_state(
            recorder.module.graph,
            recorder.examples,
            recorder.output_nodes,
            recorder.attributes_read,
        )
        now = dict(model.named_buffers(remove_duplicate=False))
        assigned = {name: x for name, x in now.items() if buffers.get(name, x) is not x}
    for name, new in assigned.items():
        node = recorder.output_nodes.get(id(new))
        _check_replacement(name, buffers[name], nodes.value(node) if node else new)
    if unset := [name for name in now if name not in buffers]:
        warn(
            f"The model gives {', '.join(unset)} a first value, and so does each call of the "
            "program. To carry a state from call to call, call the model once before you export it."
        )
    notes = list(dict.fromkeys(unrolled.notes_on(recorder.module)))
    request.check_required(recorder.fakes, notes)
    return Traced(
        recorder.module,
        recorder.examples,
        recorder.sources(recorder.examples),
        recorder.sources(outputs),
        structure,
        dict(zip(assigned, recorder.sources(list(assigned.values())), strict=True)),
        recorder.guard,
        notes,
    )


class _LengthFreeOps(TorchFunctionMode):
    """Does for `torch.export` what the capture hooks do for Dynamo."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in CELLS and func is getattr(torch, name):
            return sequences.run(name, *args, **kwargs)
        return func(*args, **kwargs)


def by_export(request: Request) -> Traced:
    with _undone_afterwards(request), _LengthFreeOps():
        program = request.export(request.model)
    own: dict[str, Any] = dict(request.model.named_parameters(remove_duplicate=False))
    own |= dict(request.model.named_buffers(remove_duplicate=False))
    leaves, places, inputs = request.leaves, iter(range(len(request.leaves))), list[Any]()
    for spec in program.graph_signature.input_specs:
        is_argument = spec.kind is InputKind.USER_INPUT
        inputs.append(
            Argument(next(places)) if is_argument else (program.constants | own)[str(spec.target)]
        )
    examples = [leaves[x.leaf] if isinstance(x, Argument) else x for x in inputs]
    fakes = traced_arguments(program)
    outputs = [Result(index) for index in range(len(program.graph_signature.output_specs))]
    guard = exporting.guards_on([free.size_in(fakes) for free in request.free])
    module, structure = program.graph_module, program.call_spec.out_spec
    return Traced(module, examples, inputs, outputs, structure, guard=guard)


def trace(request: Request, keeps_ones: bool) -> Traced:
    has_free_int = any(free.dimension is None for free in request.free)
    has_tensors = any(map(torch.is_tensor, request.leaves))
    if has_free_int or not has_tensors or exporting.is_dynamo_disabled():
        return by_export(request)
    recorder = _Recorder(request)
    try:
        return _by_dynamo(request, recorder, keeps_ones)
    except exporting.dynamo_error() as error:
        failure = str(error).strip()
    finally:
        vars(recorder).clear()  # Dynamo keeps every backend.
    try:
        traced = by_export(request)
    except Exception as error:
        kind = ValueError if isinstance(error, ValueError) else RuntimeError
        raise kind(
            "export needs the model as one graph, and neither tracer got that.\n\n"
            f"Dynamo, which can keep a loop's length free: {failure}\n\ntorch.export: {error}"
        ) from error
    reason = failure.partition("\n")[0]
    traced.notes = [f"Dynamo could not trace the model ({reason}), so its loops are unrolled."]
    return traced
