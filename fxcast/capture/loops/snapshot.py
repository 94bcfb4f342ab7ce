"""The Python state that a step can reach: what it has changed, and the way back."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.functions import LocalGeneratorObjectVariable
from torch._dynamo.variables.iter import IteratorVariable
from torch._dynamo.variables.misc import RandomVariable

from fxcast.capture.loops import dynamo
from fxcast.capture.loops.attempts import Misfit, Remedy, Site
from fxcast.capture.loops.dynamo import Variable
from fxcast.capture.loops.lists import Outputs, Part
from fxcast.reporting.unrolled import Reason


class Slot(NamedTuple):
    """A place that holds a variable."""

    owner: Variable | None
    """None for a local variable of the loop's frame."""
    key: Any
    is_attribute: bool = False

    def _store(self) -> Any:
        if self.owner is None:
            return dynamo.translator().symbolic_locals
        if self.is_attribute:
            return dynamo.output().side_effects.store_attr_mutations.setdefault(self.owner, {})
        return self.owner.items

    def put(self, value: Variable) -> None:
        self._store()[self.key] = value


class Growth(NamedTuple):
    front: tuple[Part, ...]
    back: tuple[Part, ...]


class Changes(NamedTuple):
    slots: dict[Slot, Variable]
    lists: dict[Variable, Growth]


def _is_a(variable: Variable, *classes: type) -> bool:
    return issubclass(type(variable), classes)


def _contents(variable: Variable) -> Any:
    """A copy of what a container holds, or None."""
    if type(variable) is Outputs:
        return list(variable.parts)
    items: Any = vars(variable).get("items")
    return items.copy() if isinstance(items, list | dict) else None


def _is_same(one: Any, other: Any) -> bool:
    unwrapped = [x.unwrap() if _is_a(x, variables.VariableTracker) else x for x in (one, other)]
    return unwrapped[0] is unwrapped[1]


def _are_same(ones: Any, others: Any) -> bool:
    return len(ones) == len(others) and all(map(_is_same, ones, others))


def growth_of(before: Sequence[Part], after: Sequence[Part]) -> Growth | None:
    if len(after) > len(before):
        if _are_same(before, after[: len(before)]):
            return Growth((), tuple(after[len(before) :]))
        if _are_same(before, after[-len(before) :]):
            return Growth(tuple(after[: -len(before)]), ())
    return None


def _progress(iterator: Variable) -> list[Any]:
    fields = vars(iterator).values()
    return [x for x in fields if type(x) in (int, bool) or _is_a(x, variables.ConstantVariable)]


def _modified() -> set[Variable]:
    """The objects from outside the frame that the trace has changed."""
    effects = dynamo.output().side_effects
    return {
        variable
        for variable in effects.id_to_variable.values()
        if not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        and effects.is_modified(variable)
    }


def _unrepeatable() -> Any:
    """What changes when a step does something that its graph would not do again."""
    output = dynamo.output()
    effects = output.side_effects
    logs = (output.random_calls, output.root_tx.debug_locals, effects.tensor_hooks)
    modes = output.root_tx.symbolic_torch_function_state.mode_stack
    autocast = [
        (torch._C.is_autocast_enabled(x), torch._C.get_autocast_dtype(x)) for x in ("cpu", "cuda")
    ]
    return [*map(len, (*logs, effects.save_for_backward, modes)), autocast]


def reachable(roots: Any) -> Iterator[Variable]:
    attributes = dynamo.output().side_effects.store_attr_mutations
    found: list[Variable] = []
    seen: dict[int, Any] = {}
    variables.VariableTracker.visit(found.append, roots, seen)
    for variable in found:  # It grows on the way.
        yield variable
        variables.VariableTracker.visit(found.append, attributes.get(variable), seen)


class Snapshot:
    def __init__(self, site: Site) -> None:
        tx, stored = dynamo.translator(), dynamo.output().side_effects.store_attr_mutations
        self._site, self._locals, self._modified = site, dict(tx.symbolic_locals), _modified()
        self._attributes = {owner: dict(values) for owner, values in stored.items()}
        self._unrepeatable = _unrepeatable()
        self._modes = torch._C._dynamo.guards.GlobalStateGuard()
        # A comprehension keeps its list on the stack.
        stacked = [x for x in tx.stack if _is_a(x, variables.ListVariable, Outputs)]
        self.variables = set(reachable([self._locals, stacked, list(self._modified)]))
        if any(_is_a(x, LocalGeneratorObjectVariable, RandomVariable) for x in self.variables):
            raise Misfit(site, Reason.ITERATOR)
        self._iterators = {x: _progress(x) for x in self.variables if _is_a(x, IteratorVariable)}
        self._containers = {
            variable: (type(variable), dict(vars(variable)), contents)
            for variable in self.variables
            if (contents := _contents(variable)) is not None
        }

    def value_of(self, slot: Slot) -> Variable | None:
        """None if it had none, or one that the trace has not set."""
        if slot.owner is None:
            return self._locals.get(slot.key)
        if slot.is_attribute:
            return self._attributes.get(slot.owner, {}).get(slot.key)
        return self._containers[slot.owner][2][slot.key]

    def parts_of(self, variable: Variable) -> tuple[Part, ...]:
        return tuple(self._containers[variable][2])

    def _existed(self, owner: Variable) -> bool:
        return owner in self.variables or not isinstance(owner.mutation_type, AttributeMutationNew)

    def changes(self) -> Changes:
        if _unrepeatable() != self._unrepeatable or not self._modes.check():
            raise Misfit(self._site, Reason.SIDE_EFFECT)
        if any(_progress(x) != progress for x, progress in self._iterators.items()):
            raise Misfit(self._site, Reason.ITERATOR)
        if not _modified() <= self._modified | self._containers.keys():
            raise Misfit(self._site, Reason.SIDE_EFFECT, Remedy.FIRST_APART)
        now = dynamo.translator().symbolic_locals
        values = {Slot(None, name): now.get(name) for name in {**self._locals, **now}}
        for owner, attributes in dynamo.output().side_effects.store_attr_mutations.items():
            if self._existed(owner):
                values |= {Slot(owner, name, True): value for name, value in attributes.items()}
        grown = {}
        for variable, (_, _, before) in self._containers.items():
            if growth := self._compare(variable, before, values):
                grown[variable] = growth
        slots = {x: value for x, value in values.items() if not _is_same(self.value_of(x), value)}
        return Changes(slots, grown)

    def _compare(self, variable: Variable, before: Any, values: dict[Slot, Any]) -> Growth | None:
        after = _contents(variable)
        if isinstance(before, dict):
            if not _are_same(list(before), list(after)):
                raise Misfit(self._site, Reason.SIDE_EFFECT, Remedy.FIRST_APART)
            values |= {Slot(variable, key): value for key, value in after.items()}
        elif len(before) == len(after) and type(variable) is not Outputs:
            values |= {Slot(variable, index): value for index, value in enumerate(after)}
        elif not _are_same(before, after):
            is_list = type(variable) in (Outputs, variables.ListVariable)
            is_own = is_list and variable.source is None
            if is_own and (growth := growth_of(before, after)):
                return growth
            if is_list and not is_own and len(after) > len(before):
                raise Misfit(self._site, Reason.OUTER_LIST)
            raise Misfit(self._site, Reason.OUTPUTS if is_own else Reason.SIDE_EFFECT)
        return None

    def restore(self) -> None:
        tx, stored = dynamo.translator(), dynamo.output().side_effects.store_attr_mutations
        tx.symbolic_locals.clear()
        tx.symbolic_locals.update(self._locals)
        for owner in list(filter(self._existed, stored)):
            stored[owner] = dict(self._attributes.get(owner, {}))
            if owner not in self._attributes:
                del stored[owner]
        for variable, (cls, fields, contents) in self._containers.items():
            variable.__class__ = cls
            vars(variable).clear()
            vars(variable).update(fields)
            if cls is not Outputs:
                variable.items.clear()
                (variable.items.extend if isinstance(contents, list) else variable.items.update)(
                    contents
                )
        self.refresh_tensors()

    def refresh_tensors(self) -> None:
        """A write can make a tensor need gradients, which each variable notes for itself."""
        for variable in self.variables:
            if type(variable) is variables.TensorVariable:
                variable.requires_grad = dynamo.fake(variable).requires_grad
