"""What one step hands to the next, and what the last one leaves behind.

Before a step is traced, each value that an earlier trace changed is replaced with one that holds
for any step. If this trace changes nothing else, and leaves values that the same replacements
would stand for, then by induction it holds for every step.
"""

import dataclasses
import functools
from collections.abc import Callable

from torch._dynamo import variables

from fxcast.capture.loops import attempts, dynamo, lists, numbers, snapshot, trees, unset
from fxcast.capture.loops.attempts import Misfit, Remedy
from fxcast.capture.loops.body import Body, Unsettled
from fxcast.capture.loops.dynamo import Size, Symbolic, Variable, emit, fake, symbolic
from fxcast.capture.loops.items import StackedItems
from fxcast.capture.loops.lists import Block, Earlier, Outputs, Part
from fxcast.capture.loops.numbers import Affine, Running
from fxcast.capture.loops.results import Results
from fxcast.capture.loops.snapshot import Changes, Growth, Slot, Snapshot
from fxcast.ops.scan.layouts import order_of
from fxcast.reporting.unrolled import Reason

Final = Callable[[], Variable]
"""Gives a value after the loop, once the loop is in the graph."""


def _is_unchanged(before: Variable, after: Variable) -> bool:
    if before.unwrap() is after.unwrap():
        return True
    if symbolic(before) or symbolic(after):
        return False
    if dynamo.is_tensor(before) or dynamo.is_tensor(after):
        return dynamo.is_tensor(before) and dynamo.is_tensor(after) and fake(before) is fake(after)
    if all(isinstance(x, variables.ConstantVariable) for x in (before, after)):
        return repr(before.value) == repr(after.value)
    sizes = dynamo.size_in(before), dynamo.size_in(after)
    return all(size is not None for size in sizes) and dynamo.are_equal(sizes[:1], sizes[1:])


class _Lost(Symbolic):
    """A value of the last step that has no counterpart outside its graph."""

    kind = object

    def __init__(self, body: Body, reason: Reason = Reason.SIDE_EFFECT) -> None:
        super().__init__()
        self.body, self._reason = body, reason

    def misfit(self) -> Misfit:
        return self.body.misfit(self._reason, Remedy.LAST_APART)


@dataclasses.dataclass(eq=False)
class _List:
    before: tuple[Part, ...]
    per_step: Size
    newest_index: int
    newest: Variable | None = None
    """The state that stands for the item there, if the step reads that."""


class Carried:
    def __init__(
        self, body: Body, start: Snapshot, known: Changes, is_read: Callable[[Slot], bool]
    ) -> None:
        """Put in place what stands for each of the `known` changes."""
        self._body, self._start, self._results = body, start, Results(body)
        self._entered: dict[Slot, Variable] = {}
        self._lists: dict[Variable, _List] = {}
        self._rebound: dict[Variable, _List] = {}
        """For each `outputs = outputs + [h]`, by what stands for the list."""
        self._copied: set[Variable] = set()
        """Those lists and the first ones, which no step may change."""
        self._watched: list[Variable] = []
        """Each stands for a list or dict, whose other names would miss a write to it."""
        for slot, example in known.slots.items():
            before = start.value_of(slot)
            if slot.owner is not None and (before is None or dynamo.is_tensor(slot.owner)):
                raise body.misfit(Reason.SIDE_EFFECT, Remedy.FIRST_APART)
            if before is not None and is_read(slot):
                self._entered[slot] = self._enter(before, example)
        for slot, value in self._entered.items():
            slot.put(value)
        for variable, growth in known.lists.items():
            self._enter_list(variable, growth)
        self._is_read = is_read
        self.entry = Snapshot(body.site) if self._entered or self._lists else start
        """The state in which the step starts."""
        self._containers: dict[Variable, Final] = {}
        self._finals: dict[Slot, Final | None] = {}
        self._blocks: dict[Variable, Callable[[], tuple[Part, ...]]] = {}

    def _enter(self, before: Variable, example: Variable | None) -> Variable:
        body = self._body
        if example is None:
            raise body.misfit(Reason.SIDE_EFFECT)
        if _is_unchanged(before, example):
            return before
        if dynamo.is_tensor(before) and dynamo.is_tensor(example):
            self._check_state(before, example)
            return body.state(before, fake(example).requires_grad)
        if (branch := trees.branch_of(before)) and branch.is_like(
            other := trees.branch_of(example)
        ):
            children = list(map(self._enter, branch.children, other.children))  # type: ignore[union-attr]
            entered = branch.holding(children)
            if branch.is_mutable:
                trees.watch(entered)
                self._watched.append(entered)
            return body.stand_in(entered)
        if (growth := _growth_of_copy(before, example)) and _is_stackable(growth):
            entered = Outputs(body.site, [])
            self._rebound[entered] = self._hold(entered, lists.parts_of(before), growth)  # type: ignore[arg-type]
            self._copied |= {before.unwrap(), entered}
            return entered
        if dynamo.is_none(before) and (zeros := unset.zeros_like(body, example)) is not None:
            return unset.Unset(body, zeros, self._enter(zeros, example))
        if numbers.is_float(example) and type(dynamo.number_in(before)) is float:
            return Running(body, dynamo.number_in(before))
        if (first := dynamo.size_in(before)) is not None:
            if symbolic(example, Affine) and example.body.site == body.site:
                return Affine(body, first, example.slope)
            if (second := dynamo.size_in(example)) is not None and second != first:
                return Affine(
                    body, first, dynamo.fixed_unless_of_sizes(second - first, body.length)
                )
        if dynamo.is_tensor(example) or trees.branch_of(example):
            raise body.early_misfit(Reason.STATE)
        raise body.misfit(Reason.SIDE_EFFECT, Remedy.FIRST_APART)

    def _check_plain(self, tensor: Variable) -> None:
        has_attributes = dynamo.output().side_effects.store_attr_mutations.get(tensor.realize())
        if has_attributes or not dynamo.is_plain_tensor(tensor):
            raise self._body.misfit(Reason.TENSOR)

    def _check_state(self, before: Variable, after: Variable) -> None:
        if not dynamo.is_tensor(after) or not dynamo.have_one_form(fake(before), fake(after)):
            raise self._body.early_misfit(Reason.STATE)
        self._check_plain(before)
        self._check_plain(after)
        if order_of(fake(before)) != order_of(fake(after)):
            # That order decides what is a view and what a copy, and where random numbers go.
            raise self._body.early_misfit(Reason.ORDER)

    def _enter_list(self, variable: Variable, growth: Growth) -> None:
        if _is_being_iterated(variable):
            raise self._body.misfit(Reason.OUTPUTS)
        self._lists[variable] = self._hold(variable, self._start.parts_of(variable), growth)

    def _hold(self, variable: Variable, before: tuple[Part, ...], growth: Growth) -> _List:
        body, added = self._body, growth.front or growth.back
        if not _is_stackable(growth):
            raise body.misfit(Reason.KIND_OF_OUTPUT)
        held = _List(before, lists.length_of(added), _newest_index(growth))

        def length() -> Variable:
            step = Affine(body, 0, 1)
            return numbers.linear(lists.length_of(held.before), int(held.per_step), step)

        def end(index: int) -> Variable:
            first = held.before[index] if held.before else None
            if type(first) is Block:
                first = first.last if index else None
            if first is None or not lists.are_tensors([first]):
                raise body.misfit(Reason.OUTPUTS, Remedy.FIRST_APART)
            if index != held.newest_index:
                return first
            if not lists.are_tensors(added):
                raise body.misfit(Reason.OUTPUTS)
            if held.newest is None:
                held.newest = body.state(first, lists.example_of(added[index]).requires_grad)
            return held.newest

        lists.hold(variable, body.site, [Earlier(length, end)])
        return held

    def leave(self, changes: Changes, is_kept: Callable[[Slot], bool]) -> None:
        """Check the traced step against its replacements, and choose what it returns."""
        start, finals = self._start, {}
        if any(map(trees.was_written, self._watched)):
            raise self._body.misfit(Reason.SIDE_EFFECT)
        for slot in changes.slots:
            is_bound = slot.owner is not None or start.value_of(slot) is not None
            if slot not in self._entered and is_bound and self._is_read(slot):
                raise Unsettled
        if not changes.lists.keys() <= start.variables:
            raise self._body.misfit(Reason.OUTPUTS)
        if changes.lists.keys() != self._lists.keys():
            raise Unsettled
        if self._copied & {*changes.lists, *(slot.owner for slot in changes.slots)}:
            raise self._body.misfit(Reason.OUTPUTS)
        for state, written in self._body.rows_fed_back():
            self._carry_tensor(state, emit("clone", written), is_kept=False)
        for slot, entered in self._entered.items():
            after = changes.slots.get(slot, entered)
            finals[slot] = self._carry(start.value_of(slot), entered, after, is_kept(slot))
        self._blocks = {
            x: self._collect(self._lists[x], growth) for x, growth in changes.lists.items()
        }
        for slot, after in changes.slots.items():
            if slot not in finals and after is not None and is_kept(slot):
                finals[slot] = self._last_value(after)
        slots = {**self._entered, **changes.slots}
        self._finals = {slot: finals.get(slot) if is_kept(slot) else None for slot in slots}

    def finish(self) -> None:
        """Add the loop to the enclosing graph, and leave Python's state as its last step would."""
        self._start.restore()
        self._results.add_loop()
        for slot, final in self._finals.items():
            if final:
                slot.put(final())
            else:
                dynamo.translator().symbolic_locals.pop(slot.key, None)
        for variable, parts in self._blocks.items():
            lists.hold(variable, self._body.site, parts())
        self._start.refresh_tensors()

    def _carry(
        self, before: Variable, entered: Variable, after: Variable | None, is_kept: bool
    ) -> Final:
        body = self._body
        if after is None or (entered is before and not _is_unchanged(before, after)):
            raise Unsettled
        if entered is before:
            return lambda: before
        if symbolic(entered, unset.Unset):
            return self._carry(entered.zeros, entered.state, after, is_kept)
        if symbolic(entered, Affine):
            is_next = (
                symbolic(after, Affine) and after.body is body and after.slope == entered.slope
            )
            if not is_next or after.first != entered.first + entered.slope:
                raise body.misfit(Reason.SIDE_EFFECT, Remedy.FIRST_APART)
            return lambda: dynamo.of_size(after.last)
        if entered in self._rebound:
            if not (growth := _growth_of_copy(entered, after)):
                raise body.misfit(Reason.STATE, Remedy.FIRST_APART)
            parts = self._collect(self._rebound[entered], growth)
            return lambda: Outputs(body.site, parts())
        if symbolic(entered, Running):
            entered.advance_to(after)
            return lambda: _Lost(body, Reason.FLOAT)
        if dynamo.is_tensor(entered):
            return self._carry_tensor(entered, after, is_kept)
        branch, other = trees.branch_of(entered), trees.branch_of(after)
        if not branch or not other or not branch.is_like(other):
            raise body.misfit(Reason.STATE, Remedy.FIRST_APART)
        if branch.is_mutable and after.unwrap() in self.entry.variables:
            raise body.misfit(Reason.SIDE_EFFECT)
        befores = trees.branch_of(before).children  # type: ignore[union-attr]
        carry = functools.partial(self._carry, is_kept=is_kept)
        return self._rebuilt(
            after, other, list(map(carry, befores, branch.children, other.children))
        )

    def _carry_tensor(self, entered: Variable, after: Variable, is_kept: bool) -> Final:
        self._check_state(entered, after)
        was_differentiable = self._body.tracer.before[entered.as_proxy().node].requires_grad
        if fake(after).requires_grad > was_differentiable:
            raise Unsettled
        first = fake(self._body.states[entered.as_proxy().node])
        if self._body.asks_about_gradients and first.requires_grad != fake(after).requires_grad:
            raise self._body.misfit(Reason.TENSOR, Remedy.FIRST_APART)
        return self._results.state(entered, after, is_kept)

    def _rebuilt(self, after: Variable, branch: trees.Branch, children: list[Final]) -> Final:
        """One container under two names stays one."""
        rebuild = functools.cache(lambda: branch.holding([final() for final in children]))
        return self._containers.setdefault(after.unwrap(), rebuild)

    def _last_value(self, after: Variable) -> Final:
        body = self._body
        if dynamo.is_tensor(after) and not body.is_outside(after):
            self._check_plain(after)
            return self._results.last_value(after)
        if symbolic(after, Affine) and after.body is body:
            return lambda: dynamo.of_size(after.last)
        if not symbolic(after):
            after = after.realize()
            if (size := dynamo.size_in(after)) is not None:
                return lambda: dynamo.of_size(size)
            if dynamo.is_tensor(after) or isinstance(after, variables.ConstantVariable):
                return lambda: after
        if after in self._start.variables and not symbolic(after, numbers.Number):
            return lambda: after
        if (
            after not in self.entry.variables
            and not after.source
            and (branch := trees.branch_of(after))
        ):
            return self._rebuilt(after, branch, list(map(self._last_value, branch.children)))
        return lambda: _Lost(body)

    def _collect(self, held: _List, growth: Growth) -> Callable[[], tuple[Part, ...]]:
        added = growth.front or growth.back
        is_as_held = _is_stackable(growth) and _newest_index(growth) == held.newest_index
        if not is_as_held or lists.length_of(added) != held.per_step:
            raise Unsettled
        if held.newest is not None:
            if type(newest := added[held.newest_index]) is Block:
                raise self._body.misfit(Reason.OUTPUTS)
            self._carry_tensor(held.newest, newest, is_kept=False)
        block = self._block(growth)
        return lambda: (block(), *held.before) if growth.front else (*held.before, block())

    def _block(self, growth: Growth) -> Callable[[], Block]:
        """What all the steps add to a list."""
        added = growth.front or growth.back
        if columns := lists.columns_of(added):
            blocks = [
                self._block(Growth(x, ()) if growth.front else Growth((), x)) for x in columns
            ]
            return lambda: lists.of_tuples(self._body.site, [block() for block in blocks])
        is_single = len(added) == 1 and type(added[0]) is not Block
        for item in (part for part in added if type(part) is not Block):
            self._check_plain(item)
            self._results.note_item(item)
        stacked = self._results.output(added[0] if is_single else lists.stack(added, 0))

        def block() -> Block:
            rows = emit("flip", stacked(), 0) if growth.front else stacked()
            rows = rows if is_single else emit("flatten", rows, 0, 1)
            rows = lists.with_rows_like(added[-1], rows)
            attempts.current().watch(fake(rows), self._body.site)
            items = self._items_of(rows, growth)
            if growth.front:
                return Block(rows, at=items.at)
            last = None if type(added[-1]) is Block else self._results.final_of(added[-1])
            if is_single and not items.is_shared:
                attempts.current().unshared.add(rows)
            return Block(rows, last, items.at)

        return block

    def _items_of(self, rows: Variable, growth: Growth) -> StackedItems:
        added, results = growth.front or growth.back, self._results
        per_step = lists.length_of(added)
        last_step = 0 if growth.front else fake(rows).shape[0] - per_step
        finals = [
            (last_step + lists.length_of(added[:place]), final)
            for place, part in enumerate(added)
            if type(part) is not Block and (final := results.final_of(part)) is not None
        ]
        is_shared = any(type(x) is Block or not results.is_unshared(x) for x in added)
        return StackedItems(self._body.site, rows, per_step, bool(growth.front), is_shared, finals)


def _newest_index(growth: Growth) -> int:
    return 0 if growth.front else -1


def _is_stackable(growth: Growth) -> bool:
    added = growth.front or growth.back
    return lists.are_alike(added) or bool(lists.columns_of(added))


def _is_list(variable: Variable) -> bool:
    return type(variable.unwrap()) in (Outputs, variables.ListVariable)


def _growth_of_copy(before: Variable, after: Variable) -> Growth | None:
    """`after` may be from a trace in which `Earlier` stood for the items of `before`."""
    old, new = lists.parts_of(before), lists.parts_of(after)
    if old is None or new is None or not (_is_list(before) and _is_list(after)):
        return None
    earlier = [part for part in new if type(part) is Earlier]
    return snapshot.growth_of(old if Earlier in map(type, old) else earlier or old, new)


def _is_being_iterated(variable: Variable) -> bool:
    """Dynamo's iterators share a list's items, and would not see it turn into `Outputs`."""
    if symbolic(variable):
        return variable.is_iterated
    frames, tx = [], dynamo.translator()
    while tx is not None:
        frames += [tx.stack, tx.symbolic_locals]
        tx = tx.parent
    others = (x for x in snapshot.reachable(frames) if x is not variable)
    return any(vars(other).get("items") is variable.items for other in others)
