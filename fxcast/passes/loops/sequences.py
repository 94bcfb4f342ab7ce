"""A stock cell that only reads rows and its own state leaves the loop, as a sequence op before it.

Its output is then a row, so the cells of a stack leave one after the other.
"""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from fxcast.analysis import nodes, recurrences
from fxcast.analysis.loops import Group, Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.cells.call import Call
from fxcast.ops import recurrent
from fxcast.passes import builder
from fxcast.passes.loops import edits, moves, parts, purity
from fxcast.passes.lower import drop_zero_state
from fxcast.torch_internals import fx_graphs


def _results_of(cell: Node) -> tuple[list[Node], list[list[Node]]]:
    """The nodes that have its output, and those that have each part of its next state."""
    call = recurrences.call_of(cell)
    if call.is_step and not call.cell.has_cell_state:
        return [cell], [[cell]]
    items = [
        [x for x in cell.users if op_name(x) == "getitem" and x.args[1] == index]
        for index in range(len(value(cell)))
    ]
    return items[0], items[not call.is_step :]


def _drop_batch_of_one(cell: Node) -> None:
    """torch's cell modules give an unbatched input a batch, and take it from their results."""
    call, results = recurrences.call_of(cell), nodes.nodes_in(_results_of(cell)[1])
    given, taken = [call.input, *call.state], [user for node in results for user in node.users]
    if (
        call.is_step
        and all(op_name(x) == "unsqueeze" and x.args[1:] == (0,) for x in given)
        and all(op_name(x) == "squeeze" and x.args[1:] == (0,) for x in taken)
        and (cell in results or set(results).issuperset(cell.users))
        and value(call.input).dim() == 2
    ):
        input, *state = (x.args[0] for x in given)
        cell.args = call._replace(input=input, state=state).args
        for node in dict.fromkeys([cell, *results]):
            builder.set_value(node, fx_graphs.map_tensors(lambda x: x[0], value(node)), node)
        for node in taken:
            builder.replace(node, node.all_input_nodes[0])
        for node in (x for x in dict.fromkeys(given) if not x.users):
            node.graph.erase_node(node)


def _keeps_its_state_to_itself(loop: Loop, cell: Node) -> bool:
    """The op gives the output of each step, but the rest of the state only of the last."""
    updates = dict(zip(loop.operands(Group.STATES), loop.results, strict=False))
    state, (outputs, following) = recurrences.call_of(cell).state, _results_of(cell)
    hidden = [x for x in nodes.nodes_in(following) if x not in outputs]
    return (
        len(set(state)) == len(following)
        and all(updates.get(old) in new for old, new in zip(state, following, strict=True))
        and all(list(old.users) == [cell] for old in state)
        and (cell in outputs or {*outputs, *hidden}.issuperset(cell.users))
        and all(user.op == "output" for new in hidden for user in new.users)
        and sum(x in hidden for x in loop.results) == sum(updates[x] in hidden for x in state)
    )


def _can_leave(loop: Loop, cell: Node, early: list[Node], keeps_draws: bool) -> bool:
    call, steady = recurrences.call_of(cell), purity.steady_nodes(loop)
    return (
        (call.input in early or call.input in loop.operands(Group.ROWS))
        and (call.is_step or recurrences.takes_one_step(cell))
        and steady.issuperset([*call.weights, *call.biases])
        and not (keeps_draws and call.train and call.dropout and call.layers > 1)
        and cell in purity.unobserved_nodes(loop)
        and _keeps_its_state_to_itself(loop, cell)
    )


def _whole_sequence(call: Call, splicer: builder.Splicer) -> tuple[Node, Any, list[Any]]:
    """The op; then the output of every step and the last state, as a step would shape them."""
    dim = 1 + call.batch_first
    one_step = call._replace(batch_first=False)
    whole = (
        call.over(call.input) if call.is_step else one_step._replace(input=call.input.squeeze(dim))
    )
    results = splicer.call(recurrent.OPS[whole.op], *whole.args)
    output, *last = (results[index] for index in range(2 + call.cell.has_cell_state))
    if call.is_step:
        return results.node, output, [x.squeeze(0) for x in last]
    return results.node, output.unsqueeze(dim), last


def _move_out(loop: Loop, cell: Node) -> None:
    graph, operands, state = loop.node.graph, loop.operands(), recurrences.call_of(cell).state
    splicer, indices = builder.Splicer(cell, graph), [list(operands).index(x) for x in state]
    with graph.inserting_before(loop.node):
        call = Call.of(op_name(cell), splicer.proxies(map_arg(cell.args, operands.__getitem__)))
        sequence, output, last = _whole_sequence(call, splicer)
        for index, part in zip(indices, last, strict=True):
            edits.replace_result(loop, index, part.node)
    outputs, _ = _results_of(cell)
    row = edits.add_operand(loop, Group.ROWS, output.node, outputs[0]) if outputs else None
    edits.drop_results(loop, indices)
    for node in outputs:
        node.replace_all_uses_with(row)  # type: ignore[arg-type]
    for node in (*cell.users, cell):
        loop.graph.erase_node(node)
    edits.drop_operands(loop, state)
    drop_zero_state(sequence)


def move_cells_out(loop: Loop, keeps_draws: bool) -> list[str]:
    """The names of those that left."""
    names = []
    for cell in [
        x for x in loop.graph.nodes if recurrences.is_step(x) or recurrences.is_sequence(x)
    ]:
        _drop_batch_of_one(cell)
        early = parts.of_rows_alone(loop, keeps_draws)
        if cell.users and _can_leave(loop, cell, early, keeps_draws):
            moves.move_before(loop, parts.leading_to([recurrences.call_of(cell).input], early))
            _move_out(loop, cell)
            names.append(op_name(cell))
    return names
