"""Roll a chain of cell calls back into one sequence op.

The op needs every step's input before it gives any output. So it takes the place of the last cell,
and whatever waited for an earlier one moves after it, in order. If a later step's input is among
those, the chain has feedback, and is cut there.
"""

import collections
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.effects import Effects, exposes_operands, may_draw, switches_mode
from fxcast.analysis.facts import Target
from fxcast.analysis.nodes import op_name
from fxcast.analysis.recurrences import call_of, is_step
from fxcast.cells.call import Call
from fxcast.ops import recurrent
from fxcast.passes.builder import Splicer, replace, splicing
from fxcast.passes.context import Context
from fxcast.policy import rules
from fxcast.runtime import modules

_RANDOM = "the random number generator"
_ERASABLE = ("clone", "getitem", "select", "squeeze", "unbind_copy")


def _identity(node: Node) -> Hashable:
    return node.target if node.op == "get_attr" else node


def _parameters(cell: Node) -> list[Hashable]:
    call = call_of(cell)
    return [cell.target, *map(_identity, nodes.nodes_in((call.weights, call.biases)))]


def _is_call(node: Any, name: str, *args: Any) -> bool:
    return isinstance(node, Node) and op_name(node) == name and node.args[1:] == args


def _state_path(part: Any, index: int, is_pair: bool) -> list[Node]:
    """The nodes from one part of a cell's state back to the cell that made it; or none."""
    path = [part]
    if _is_call(part, "unsqueeze", 0) and _is_call(part.args[0], "squeeze", 0):
        path += [part.args[0], part.args[0].args[0]]
    if is_pair and not _is_call(path[-1], "getitem", index):
        return []
    path += [path[-1].args[0]] if is_pair else []
    return path if is_step(path[-1]) else []


def _state_paths(cell: Node) -> list[list[Node]]:
    state = call_of(cell).state
    state = state if isinstance(state, list) else []
    return [_state_path(part, index, len(state) == 2) for index, part in enumerate(state)]


def _previous(cell: Node) -> Node | None:
    makers = {path[-1] if path else None for path in _state_paths(cell)}
    maker = makers.pop() if len(makers) == 1 else None
    return maker if maker and _parameters(maker) == _parameters(cell) else None


def _chains(graph: Graph) -> list[list[Node]]:
    chains: list[list[Node]] = []
    ending_in: dict[Node | None, list[Node]] = {}
    for cell in filter(is_step, graph.nodes):
        chain = ending_in.pop(_previous(cell), None)
        if chain is None:
            chains.append(chain := [])
        chain.append(cell)
        ending_in[cell] = chain
    return [chain for chain in chains if len(chain) > 1]


def _is_unused_item(node: Node) -> bool:
    return op_name(node) == "getitem" and not node.users


def _is_watched(following: Node) -> bool:
    """Whether a hook or unknown code gets the hidden state, and so may want its whole gradient."""
    users = (user for node in _state_paths(following)[0] for user in node.users)
    return any(nodes.is_call(user) and exposes_operands(user) for user in users)


def _leaks_cell_state(cell: Node, following: Node) -> bool:
    if not call_of(cell).cell.has_cell_state:
        return False
    path = [following, *_state_paths(following)[1]]
    used = [
        user for user in cell.users if not (_is_call(user, "getitem", 0) or _is_unused_item(user))
    ]
    return used != [path[-2]] or any(len(node.users) > 1 for node in path[1:-1])


class _Run:
    """The longest start of a chain that one op can replace, and the nodes that must wait for it."""

    def __init__(self, chain: list[Node], start: int, effects: Effects, context: Context) -> None:
        self._effects, self._context = effects, context
        # Inductor draws its own random numbers, so their order is not ours to keep.
        self._keeps_draws = context.target is not Target.INDUCTOR
        self.cells, self.waiting = [chain[start]], list[Node]()
        self._late, self._read, self._written = set[Node](), set[Hashable](), set[Hashable]()
        self._delay(chain[start])
        self.obstacle = ""
        for index in range(start + 1, len(chain)):
            self.obstacle = self._extend(chain[index])
            if self.obstacle:
                break

    def _writes(self, node: Node) -> list[Hashable]:
        return self._effects.writes(node) + [_RANDOM] * (self._keeps_draws and may_draw(node))

    def _rules(self, cell: Node) -> tuple[object, ...]:
        scopes, policy = self._context.scopes, self._context.policy
        return rules.of(cell), scopes.matching(scopes.of(cell), policy.float_modules, every=False)

    def _delay(self, node: Node) -> None:
        self._late.add(node)
        self._read.update(map(self._effects.memory, node.all_input_nodes))
        self._written.update(self._writes(node))

    def _sees_late_write(self, node: Node) -> bool:
        return any(self._effects.memory(x) in self._written for x in node.all_input_nodes)

    def _extend(self, cell: Node) -> str:
        if self._rules(cell) != self._rules(self.cells[-1]):
            return "the steps run under different rules"
        node, waiting = self.cells[-1].next, []
        while node is not cell:
            if switches_mode(node):
                return "the grad mode or autocast changes between steps"
            if (
                not self._late.isdisjoint(node.all_input_nodes)
                or self._sees_late_write(node)
                or any(x in self._read or x in self._written for x in self._writes(node))
            ):
                self._delay(node)
                waiting.append(node)
            node = node.next
        if self._sees_late_write(cell):
            return "an operand is written between steps"
        if call_of(cell).input in self._late:
            return "a step's input depends on an earlier step"
        if _is_watched(cell):
            return "the hidden state of an inner step goes to a hook or to unknown code"
        if _leaks_cell_state(self.cells[-1], cell):
            return "the cell state of an inner step is used"
        self._delay(cell)
        self.cells.append(cell)
        self.waiting += waiting
        return ""


def _step_of(node: Any) -> tuple[Node, int, int] | None:
    """`(tensor, dim, index)` if a node is `tensor.select(dim, index)` in any spelling."""
    if not isinstance(node, Node) or node.kwargs or op_name(node) not in ("select", "getitem"):
        return None
    source, where = node.all_input_nodes[0], list[Any](node.args[1:])
    if op_name(source) in ("unbind", "unbind_copy"):
        source, where = source.all_input_nodes[0], [nodes.argument(source, 1, "dim", 0), *where]
    elif not isinstance(nodes.value(source), torch.Tensor):
        return None
    elif op_name(node) == "getitem":
        key = where[0] if isinstance(where[0], tuple) else (where[0],)
        picked = [(dim, index) for dim, index in enumerate(key) if index != slice(None)]
        where = list(picked[0]) if len(picked) == 1 else [None, None]
    dim, index = where
    return (source, dim, index) if type(dim) is type(index) is int and index >= 0 else None


def _is_only_read(step: Node, by: Node, effects: Effects) -> bool:
    """Whether `by` can take a step's values from its source, and nothing would differ."""
    makers = [x for x in step.all_input_nodes[:1] if op_name(x).startswith("unbind")]
    return (
        not effects.is_written(step)
        and effects.share_modes([*makers, step, by])
        and not any(user.op == "output" or exposes_operands(user) for user in step.users)
    )


def _stacked(inputs: list[Any], splicer: Splicer, effects: Effects) -> Any:
    """`torch.stack(inputs)`, without the copy when they are consecutive steps of one tensor."""
    steps = [_step_of(input) for input in inputs]
    if steps[0] and all(_is_only_read(input, splicer.origin, effects) for input in inputs):
        source, dim, first = steps[0]
        for stride in (1, -1):
            indices = range(first, first + stride * len(inputs), stride)
            if steps == [(source, dim, index) for index in indices]:
                run = splicer.proxies(source).narrow(dim, min(indices), len(inputs)).movedim(dim, 0)
                return run if stride == 1 else run.flip(0)
    return torch.stack(splicer.proxies(inputs))


def _sequence_for(
    cells: list[Node], splicer: Splicer, effects: Effects
) -> tuple[Any, list[Any], Any]:
    """The sequence op's output, each step's hidden state, and an LSTM's last cell state."""
    call = Call.of(op_name(cells[0]), splicer.proxies(cells[0].args))
    if not isinstance(call.state, list):
        call = call._replace(state=modules.layer_state(call.state))
    call = call.over(_stacked([call_of(cell).input for cell in cells], splicer, effects))
    results = splicer.call(recurrent.OPS[call.op], *call.args)
    output = results[0]
    # Copies, because the cells' results were separate tensors that may be written or returned.
    steps = splicer.call(torch.unbind_copy, output)
    last_cell = results[2].squeeze(0).clone().node if call.cell.has_cell_state else None
    return output.node, [steps[index].node for index in range(len(cells))], last_cell


def _erase_unused(node: Node) -> None:
    """Erase a node, and the views after it, if nothing else uses them."""
    for user in list(node.users):
        if op_name(user) in ("getitem", "squeeze", "unsqueeze"):
            _erase_unused(user)
    if not node.users:
        node.graph.erase_node(node)


def _skip_restacking(steps: list[Node], output: Node, effects: Effects) -> None:
    """`torch.stack` of every step is the output that the steps were taken from."""
    stack = next((user for user in steps[0].users if op_name(user) == "stack"), None)
    if stack is None or nodes.nodes_in((stack.args, stack.kwargs)) != steps:
        return
    if effects.share_modes([output, stack]) and not any(map(effects.is_written, [stack, *steps])):
        with splicing(stack) as splicer:
            dim = nodes.argument(stack, 1, "dim", 0)
            splicer.finish(splicer.proxies(output).movedim(0, dim).contiguous())


def _roll(run: _Run, effects: Effects) -> list[Node]:
    graph, last = run.cells[0].graph, run.cells[-1]
    splicer = Splicer(last)
    with graph.inserting_before(last):
        output, steps, last_cell = _sequence_for(run.cells, splicer, effects)
    for node in run.waiting:
        last.prepend(node)
    for node in splicer.created:
        effects.add(node)
    for cell, hidden in reversed(list(zip(run.cells, steps, strict=True))):
        if last_cell is None:
            effects.join(hidden, cell)
            replace(cell, hidden)
            continue
        for user in list(cell.users):
            if _is_call(user, "getitem", 0) or (_is_call(user, "getitem", 1) and cell is last):
                new = last_cell if user.args[1] else hidden
                effects.join(new, user)
                replace(user, new)
            elif op_name(user) != "getitem" and cell is last:
                nodes.substitute(user, cell, (hidden, last_cell))
        _erase_unused(cell)
    _skip_restacking(steps, output, effects)
    return splicer.created


def roll_loops(graph: Graph, context: Context) -> None:
    if not (chains := _chains(graph)):
        return
    effects, leftovers = Effects(graph, context.tensors), list[Node]()
    for chain in chains:
        context.current, name = chain[0], op_name(chain[0])
        where = context.scopes.of(chain[0])[0].name or "the model"
        start, obstacles = 0, collections.Counter[str]()
        while start < len(chain):
            run = _Run(chain, start, effects, context)
            start += len(run.cells)
            obstacles[run.obstacle] += 1
            if len(run.cells) > 1:
                leftovers += [cell.all_input_nodes[0] for cell in run.cells] + _roll(run, effects)
                context.notes.append(f"Rolled up {len(run.cells)} calls of {name} in {where}.")
        fate = "is not rolled up" if obstacles.total() == len(chain) else "is rolled up in parts"
        context.notes += [
            f"A chain of {len(chain)} calls of {name} in {where} {fate}: {obstacle}."
            for obstacle in filter(None, obstacles)
        ]
    unused = {x for x in leftovers if op_name(x) in _ERASABLE}
    for node in reversed(graph.nodes):
        if node in unused and not node.users:
            graph.erase_node(node)
