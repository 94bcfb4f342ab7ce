"""A program, with the way in which one set of sizes is cut into its rows and parts."""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcast.kernels.scan import cuts, values
from fxcast.kernels.scan.axes import Axis, row_shape
from fxcast.kernels.scan.inputs import Draw
from fxcast.kernels.scan.lowering import Lowering
from fxcast.kernels.scan.operands import Operand
from fxcast.kernels.scan.program import Kernel, Program, Role, Unsupported
from fxcast.kernels.scan.schedule import schedule
from fxcast.kernels.scan.translate import Translation
from fxcast.kernels.scan.values import Kind, Value


def _totals(order: list[Value], step: Translation, rows: Axis) -> set[Value]:
    uses = collections.Counter([*step.updates, *step.outputs])
    uses.update(operand for value in order for operand in value.operands)
    return {
        state
        for state, update in zip(step.states, step.updates, strict=True)
        if state in rows.shares and uses[state] == uses[update] == 1
        if update.kind is Kind.MAP and update.detail == "add" and state in update.operands
    }


class Plan:
    def __init__(self, step: Translation, grain: cuts.Grain) -> None:
        order = values.in_order([*step.states, *step.updates, *step.outputs])
        axes = cuts.choose(dict(zip(step.states, step.updates, strict=True)), step.outputs, grain)
        totals, used = _totals(order, step, axes[0]), set(order)
        inputs = [x for x in step.inputs.sources if x in used and x not in step.states]
        for value in (*step.states, *inputs):
            for dim, size in enumerate(value.shape):
                if getattr(size, "follows_length", False) and axes[0].dims.get(value) != dim:
                    raise Unsupported("it reads a whole sequence, whose length changes")
        roles = [
            *(
                (x, Role.TOTAL if x in totals else Role.STATE, step.inputs.orders[x])
                for x in step.states
            ),
            *((x, Role.INPUT, step.inputs.orders[x]) for x in inputs),
            *((x, Role.OUTPUT, range(x.rank)) for x in step.outputs),
        ]
        operands = [
            Operand(number, role, value, order, axes)
            for number, (value, role, order) in enumerate(roles)
        ]
        count, end = len(step.states), len(step.states) + len(inputs)
        self._states, self._outputs = operands[:count], operands[end:]
        self._inputs = list(
            zip(operands[count:end], map(step.inputs.sources.__getitem__, inputs), strict=True)
        )
        self._results = [(x.shape, x.dtype) for x in step.outputs]
        self._draws, self._keeps_draws = step.inputs.draws, step.inputs.keeps_draws

        accesses = [operand.access for operand in operands]
        lowering = Lowering([x.buffer for x in operands], lambda value: row_shape(value, axes))
        results = [*step.updates, *step.outputs]
        lowering.run(
            dict(zip((*step.states, *inputs), accesses, strict=False)),
            list(zip(results, accesses[:count] + accesses[end:], strict=True)),
        )
        self.program = Program(tuple(lowering.buffers), schedule(lowering.statements))

    def _draw(self, length: int, device: torch.device, order: range | None) -> list[Tensor]:
        """For all steps at once, or step by step in `order`, which gives eager mode's numbers."""
        if order is None:
            return [draw.make(device, length) for draw in self._draws]
        steps = {step: [draw.make(device, 1) for draw in self._draws] for step in order}
        by_draw = zip(*map(steps.__getitem__, range(length)), strict=True)
        return list(map(Draw.join, self._draws, by_draw))

    def run(
        self,
        kernel: Kernel,
        length: int,
        arguments: Sequence[Tensor],
        weights: Sequence[Tensor],
        is_reversed: bool,
    ) -> list[Tensor]:
        """The last states and the stacked outputs. `arguments` are the step's, with whole rows."""
        like = arguments[0]
        if self._draws:
            order = range(length)[:: -1 if is_reversed else 1] if self._keeps_draws else None
            arguments = [*arguments, *self._draw(length, like.device, order)]
        states = [state.clone() for state in arguments[: len(self._states)]]
        outputs = [like.new_empty((length, *shape), dtype=dtype) for shape, dtype in self._results]
        first = list(map(Operand.start, self._states, states))
        inputs = [
            operand.read(arguments[source] if isinstance(source, int) else source(like), length)
            for operand, source in self._inputs
        ]
        rooms = [x.room_for(output, length) for x, output in zip(self._outputs, outputs)]  # noqa: B905
        kernel([*first, *inputs, *rooms], weights, length, is_reversed)
        results = [*states, *outputs]
        for operand, room, result in zip(self._states + self._outputs, first + rooms, results):  # noqa: B905
            operand.finish(room, result)
        return results
