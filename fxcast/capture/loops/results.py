"""Make the node of a traced step, so that its results share memory wherever that can be seen.

A loop's results are new tensors. Eager code may have several names for one tensor, or for views of
one, and that shows when one of them is written. So such results are watched from then on.
"""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Graph, GraphModule, Node

from fxcast.analysis.nodes import is_call, op_name, value
from fxcast.capture.loops import attempts, dynamo
from fxcast.capture.loops.attempts import Remedy
from fxcast.capture.loops.body import Body, Row, blank
from fxcast.capture.loops.dynamo import Variable, emit, fake
from fxcast.capture.loops.worth import SHORTEST_OF_ANY_KIND
from fxcast.capture.loops.writes import Writes
from fxcast.ops.scan.layouts import order_of
from fxcast.reporting.unrolled import Reason
from fxcast.runtime.loops import loop
from fxcast.torch_internals.fakes import size_hint
from fxcast.torch_internals.memory import storage_id


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def _largest(tensors: Iterable[Tensor]) -> int:
    return max((size_hint(x.numel()) for x in tensors), default=0)


def _reads_values(node: Node) -> bool:
    """Dynamo may know a small tensor's value, and would take it for that of every step."""
    is_known = op_name(node) in ("item", "tolist") and not isinstance(value(node), torch.SymFloat)
    return is_known or bool(node.meta.get("unbacked_bindings"))


class Results:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._next: dict[Node, Node] = {}
        """The value that each state has in the next step."""
        self._outputs: list[Node] = []
        self._kept: list[Tensor] = []
        """The fake values that variables hold after the last step."""
        self._items: list[Tensor] = []
        """Those that each step adds to a list."""
        self._stacked_for_last: list[Tensor] = []
        """Those of `_kept` that are no state, and so have to be outputs."""
        self._last: dict[int, Callable[[], Variable]] = {}
        self._got: dict[Any, Variable] = {}
        self._keeps_an_earlier_value = False

    def state(self, entered: Variable, after: Variable, is_kept: bool) -> Callable[[], Variable]:
        placeholder = entered.as_proxy().node
        self._next[placeholder] = self._body.node_of(after)
        self._kept += [fake(after)] * is_kept
        return self._last.setdefault(id(fake(after)), lambda: self._got[placeholder])

    def output(self, variable: Variable) -> Callable[[], Variable]:
        """Its values at all steps, stacked."""
        return self._output(self._body.node_of(variable))

    def _output(self, node: Node) -> Callable[[], Variable]:
        if node not in self._outputs:
            self._outputs.append(node)
        position = self._outputs.index(node)
        return lambda: self._got[position]

    def note_item(self, variable: Variable) -> None:
        self._body.node_of(variable)
        self._items.append(fake(variable))

    def last_value(self, variable: Variable) -> Callable[[], Variable]:
        self._kept.append(fake(variable))
        if id(fake(variable)) not in self._last:
            self._stacked_for_last.append(fake(variable))
            stacked, order = self.output(variable), order_of(fake(variable))
            self._last[id(fake(variable))] = functools.cache(
                lambda: dynamo.copy_in_order(emit("select", stacked(), 0, -1), order)
            )
        return self._last[id(fake(variable))]

    def final_of(self, variable: Variable) -> Variable | None:
        """Its value at the last step, if that is at hand."""
        final = self._last.get(id(fake(variable)))
        return final() if final else None

    def is_unshared(self, item: Variable) -> bool:
        """Whether each step makes it anew, and no name but its own reaches it after the loop."""
        inputs = (*map(value, self._body.tracer.before), *self._body.copied_views)
        others = [*inputs, *self._items, *(x for x in self._kept if x is not fake(item))]
        is_alone = list(map(storage_id, others)).count(storage_id(fake(item))) == 1
        return is_alone and not self._keeps_an_earlier_value

    def _inputs(self) -> dict[Node, Tensor]:
        """For each tensor that the step takes, one with the memory that it has outside."""
        body = self._body
        return {
            x: fake(body.states[x]) if x in body.states else value(x) for x in body.tracer.before
        }

    def _check_written(self, placeholder: Node) -> None:
        """Nothing else may see what is written: no other input, and no result."""
        inputs = self._inputs()
        written = {storage_id(inputs.pop(placeholder)), storage_id(value(placeholder))}
        nexts = {state: value(node) for state, node in self._next.items()}
        others = [*inputs.values(), *map(value, inputs), *self._items]
        kept = self._kept
        if (own := nexts.pop(placeholder, None)) is not None:
            # The next step writes to this step's result, so that must be the state's alone.
            others += [own] * (storage_id(own) in written)
            kept = [tensor for tensor in kept if tensor is not own]
            written.add(storage_id(own))
        if written.intersection(map(storage_id, [*others, *nexts.values(), *kept])):
            raise self._body.misfit(Reason.WRITE)

    def _shared(self) -> set[int | None]:
        """The memory that eager code reaches by two ways, where the loop has two copies."""
        inputs = {storage_id(value(node)) for node in self._body.tracer.before}
        inputs |= set(map(storage_id, self._body.copied_views))
        kept = collections.Counter(map(storage_id, _distinct(self._kept)))
        escapes = {storage for storage, count in kept.items() if count > 1 or storage in inputs}
        self._keeps_an_earlier_value = bool(escapes)
        if escapes and not attempts.plan_for(self._body.site).steps_after:
            # They may be written after the graph has ended, where nothing can watch them.
            raise self._body.misfit(Reason.ALIAS, Remedy.LAST_APART)
        shared = escapes | set(map(storage_id, self._items))
        for _ in self._next:  # A state passes on whatever it shares.
            for state, node in self._next.items():
                if storage_id(value(state)) in shared:
                    shared.add(storage_id(value(node)))
        return shared

    def _check_last_values(self) -> None:
        """A last step apart spares the stack of a large value that is only read after the loop."""
        body, items = self._body, set(map(id, self._items))
        is_short = dynamo.is_static(body.length) and body.length <= SHORTEST_OF_ANY_KIND  # type: ignore[operator]
        # Such a step could cost these their scan, or tie their graph to one length.
        is_at_risk = is_short or body.reads_numbers or torch.compiler.is_exporting()
        if is_at_risk or attempts.plan_for(body.site).steps_after:
            return
        row = _largest(fake(x.variable) for x in body.rows.values())
        wasted = _largest(x for x in self._stacked_for_last if id(x) not in items)
        if wasted > row and wasted >= _largest(map(value, self._next)):
            raise body.misfit(Reason.STATE, Remedy.LAST_APART)

    def add_loop(self) -> None:
        body, output = self._body, dynamo.output()
        graph = body.tracer.graph
        graph.output(None)
        module = GraphModule(dict(output.nn_modules), graph)
        if any(_reads_values(node) for node in graph.nodes):
            raise body.misfit(Reason.TENSOR)
        writes = Writes(body, graph)
        for placeholder in writes.inputs:
            self._check_written(placeholder)
        shared = self._shared()
        self._check_last_values()
        if any(storage_id(fake(row)) in shared for row in body.earlier_rows.values()):
            raise body.misfit(Reason.WRITE)  # In eager code it is a view.
        watched = [x for node, x in self._inputs().items() if storage_id(value(node)) in shared]
        tensors = [*self._kept, *map(value, self._next.values())]
        finals = [self._last[id(x)] for x in tensors if storage_id(x) in shared]

        states = {placeholder: body.states[placeholder] for placeholder in self._next}
        rows = {row.variable.as_proxy().node: row for row in body.rows.values()}
        constants = {inner.node: outer for outer, inner in body.tracer.lifted_freevars.items()}
        write_backs = [
            self._write_back(placeholder, written, states, rows, constants)
            for placeholder, written in writes.afterwards.items()
        ]
        self._call(module, states, rows, constants)
        for write_back in write_backs:
            write_back()
        for tensor in [*watched, *(fake(final()) for final in finals)]:
            attempts.current().watch(tensor, body.site)

    def _write_back(
        self,
        placeholder: Node,
        written: Node,
        states: dict[Node, Any],
        rows: dict[Node, Row],
        constants: dict[Node, Any],
    ) -> Callable[[], object]:
        """The loop reads copies, since backward may need what they were before the write."""
        example = value(placeholder)
        placeholder.meta["example_value"] = blank(example, example.requires_grad)
        if placeholder in rows:
            _, read, write = row = rows[placeholder]
            if write is None:
                raise self._body.misfit(Reason.WRITE)
            stacked = self._output(written)
            rows[placeholder] = row._replace(read=lambda: emit("clone", read()))
            return lambda: write(_with_rows_of(stacked(), example.shape))
        first = states[placeholder] if placeholder in states else constants.pop(placeholder)
        states[placeholder] = emit("clone", first)
        if placeholder in self._next:
            # Only the first step wrote to the tensor from outside.
            stacked = self._output(written)
            return lambda: emit("copy_", first, emit("select", stacked(), 0, 0))
        self._next[placeholder] = written
        return lambda: emit("copy_", first, self._got[placeholder])

    def _call(
        self,
        traced: GraphModule,
        states: dict[Node, Any],
        rows: dict[Node, Row],
        constants: dict[Node, Any],
    ) -> None:
        output, length = dynamo.output(), self._body.length
        results = [*map(self._next.__getitem__, states), *self._outputs]
        if not results and not any(map(is_call, traced.graph.nodes)):
            return
        rows = {node: row for node, row in rows.items() if node.users or node in results}
        constants = {node: x for node, x in constants.items() if node.users or node in results}
        graph, copies = Graph(), dict[Node, Node]()
        calls = [node for node in traced.graph.nodes if node.op not in ("placeholder", "output")]
        for node in [*states, *rows, *constants, *calls]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))

        name = output.install_subgraph("step", GraphModule(traced, graph))
        step = output.create_proxy("get_attr", name, (), {})
        operands = (states.values(), [row.read() for row in rows.values()], constants.values())
        args = dynamo.as_proxies((step, length, *map(tuple, operands)))
        examples = tuple(
            blank(value(node), value(node).requires_grad, *[length] * (position >= len(states)))
            for position, node in enumerate(results)
        )
        proxy = output.create_proxy("call_function", loop, args, {})
        proxy.node.meta["example_value"] = examples
        got = (wrap_fx_proxy(dynamo.translator(), proxy[i], x) for i, x in enumerate(examples))
        self._got.update(zip([*states, *range(len(self._outputs))], got, strict=True))


def _with_rows_of(stacked: Variable, shape: torch.Size) -> Variable:
    found = fake(stacked).shape
    return (
        stacked
        if dynamo.are_equal(found[1:], shape)
        else emit("reshape", stacked, (found[0], *shape))
    )
