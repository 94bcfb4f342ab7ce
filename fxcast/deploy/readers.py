"""Which ops read each parameter of a model, when it is called on an example.

The model runs once, in float32 and with no half copy. Each graph's reads are those of its plan.
Whatever touches a parameter outside the graphs is heard as it runs. So is a write, which is
undone with the rest of the model's state: only a weight that is written needs a copy for that.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from fxcast.analysis import nodes, weight_reads
from fxcast.analysis.weight_reads import Kind, Read
from fxcast.deploy import uses
from fxcast.diagnose.snapshot import Snapshot
from fxcast.diagnose.tracing import Call, Traced, tracing
from fxcast.policy import Policy, names
from fxcast.reporting import coverage
from fxcast.reporting.records import GraphRecord, record_of, unmatched_in_all
from fxcast.runtime import cache, frozen
from fxcast.torch_internals import memory, modes, nn_modules, python_dispatch

Reads = dict[int, list[Read]]
"""By the `id` of a parameter, so that none is kept alive."""


def _span(tensor: Tensor) -> range:
    """The addresses between a tensor's first and last value."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _reads_of(weight: Node, dtype: torch.dtype) -> list[Read]:
    """A recurrent op is no rounding of its input, which the CPU's kernels read in float32."""
    of_rows = list(uses.past_lookups(filter(uses.is_lookup, uses.of(weight))))
    is_rounded = of_rows and all(uses.is_rounding(use, dtype) for use in of_rows)
    kind = Kind.ROUNDED_ROWS if is_rounded else Kind.ROWS
    return [Read(kind) if x.kind is Kind.ROWS else x for x in weight_reads.reads(weight)]


def _values(tensor: Tensor) -> Tensor:
    return tensor.rounded if isinstance(tensor, frozen.FrozenWeight) else tensor


class _Writes:
    def __init__(self, model: nn.Module) -> None:
        self._snapshot = Snapshot()
        self._unwritten: dict[int | None, list[Tensor]] = collections.defaultdict(list)
        for values in map(_values, model.parameters()):
            if storage := memory.storage_id(values):
                self._unwritten[storage].append(values)

    def hear(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if isinstance(op, python_dispatch.Op):
            for tensor in nodes.tensors_in(python_dispatch.written_arguments(op, args, kwargs)):
                for values in self._unwritten.pop(memory.storage_id(_values(tensor)), ()):
                    self._snapshot.add(values.detach(), depth=0)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._snapshot.restore()


class _Survey:
    def __init__(self, model: nn.Module, policy: Policy) -> None:
        self.writes = _Writes(model)
        self.policy = dataclasses.replace(policy, weight_cache="auto")
        self.reads: Reads = collections.defaultdict(list)
        self.records: list[GraphRecord] = []
        self._by_storage = collections.defaultdict(list)
        for weight in model.parameters():
            if cache.why_not_cached(weight) is None:
                self._by_storage[memory.storage_id(weight)].append((id(weight), _span(weight)))
        self._plans: dict[Traced, list[list[Read]]] = {}

    def note(self, tensor: Any, reads: Iterable[Read]) -> None:
        """For each parameter whose memory `tensor` shares."""
        if type(tensor) not in (Tensor, nn.Parameter):
            return
        for weight, span in self._by_storage.get(memory.storage_id(tensor), ()):
            if (own := _span(tensor)).start < span.stop and span.start < own.stop:
                self.reads[weight] += [x if own == span else Read(x.kind) for x in reads]

    def run_graph(self, traced: Traced, inputs: Sequence[Any]) -> Any:
        with modes.without_dispatch_modes():
            if traced not in self._plans:
                module = traced.rewrite(inputs, self.policy)
                self.records.append(module.meta["fxcast_record"])
                placeholders = module.graph.find_nodes(op="placeholder")
                self._plans[traced] = [
                    _reads_of(node, self.policy.dtype) if isinstance(input, Tensor) else []
                    for node, input in zip(placeholders, inputs, strict=True)
                ]
            for input, reads in zip(inputs, self._plans[traced], strict=True):
                self.note(input, reads)
            with python_dispatch.Listener(self.writes.hear):
                return traced.original(*inputs)

    def hear(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.writes.hear(op, args, kwargs)
        if getattr(op, "is_view", False) or frozen.reads_no_values(op):
            return
        name = names.spelling(op)
        # Outside a graph, nothing says which of the policy's rules cover the lookup.
        is_pinned = any(pin.op == name for pin in self.policy.pins) or name in self.policy.blacklist
        is_lookup = op is torch.ops.aten.embedding.default
        is_free = is_lookup and not (is_pinned or self.policy.float_modules)
        for tensor in nodes.tensors_in([args, list(kwargs.values())]):
            self.note(tensor, [Read(Kind.ROWS if is_free else Kind.FLOAT)])


def is_transformed(module: nn.Module) -> bool:
    return isinstance(module, GraphModule) and record_of(module) is not None


def _planned_reads(module: GraphModule) -> Iterator[tuple[Any, list[Read]]]:
    """A module from `transform` has one graph for every call, so it need not run."""
    for node in module.graph.nodes:
        target = nodes.attribute(node) if node.op in ("get_attr", "call_module") else None
        if isinstance(target, Tensor):
            yield target, list(weight_reads.reads(node))
        elif node.op == "call_module" and target is not None:
            is_lookup = type(target) is nn.Embedding and target.max_norm is None
            is_lookup = is_lookup and not nn_modules.has_hooks(target)
            read = weight_reads.lookup(node) if is_lookup else Read(Kind.FLOAT)
            yield from ((weight, [read]) for weight in target.parameters())


def find_reads(model: nn.Module, call: Call, policy: Policy) -> Reads:
    """A parameter that is absent was not read, or is of a kind that has no half copy."""
    survey = _Survey(model, policy)
    if not is_transformed(model):
        with (
            torch.no_grad(),
            survey.writes.undone(),
            tracing(model, keeps_weights=False) as tracer,
            python_dispatch.Listener(survey.hear),
            tracer.running(call, survey.run_graph, sees_all=True),
        ):
            coverage.warn_of_unmatched(unmatched_in_all(survey.records), model)
    transformed: list[Any] = list(filter(is_transformed, model.modules()))
    # Dynamo traces through such a module's casts, which then look like any other reader.
    for weight in (weight for module in transformed for weight in module.parameters()):
        survey.reads.pop(id(weight), None)
    for module in transformed:
        for weight, reads in _planned_reads(module):
            survey.note(weight, reads)
    return {weight: reads for weight, reads in survey.reads.items() if reads}
