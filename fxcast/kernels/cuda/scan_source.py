"""Write a program as one Triton kernel, with an instance for each row and part. It holds no names.

With no product the kernel runs all the steps, and loads the inputs of the next few while it
computes these. With products, a launch runs one stage, and the first stage of a step follows the
last of the one before in the same launch.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxcast.kernels.cuda import scan_tiles as tiles
from fxcast.kernels.cuda.scan_tiles import Axis, Region, Use, lanes_of
from fxcast.kernels.scan import pointwise
from fxcast.kernels.scan.program import Access, Buffer, Lifetime, Nest, Program, Role, Stage, Store
from fxcast.kernels.scan.text import PointWriter, Text, reduction_of

_MOST_AHEAD = 4
_LOAD_REGISTERS = 64
"""Of each thread, for the inputs that it loads before it needs them."""
_BY_STEP = (Role.INPUT, Role.OUTPUT)
_STRIDES = ("step", "row", "part")


def strides_of(buffer: Buffer, program: Program) -> range:
    """The dimensions of an operand whose strides follow it among the kernel's arguments."""
    return range(0 if buffer.role in _BY_STEP else 1, 2 if program.products else 3)


def _number(number: float, shape: Sequence[int] = ()) -> str:
    if number == 0 and math.copysign(1, number) < 0:
        return f"{_number(0.0, shape)} * -1.0"  # Triton drops the sign of a literal zero.
    literal = repr(number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full({list(shape)}, {literal}, tl.float32)"


def _spread(value: str, kept: Sequence[object]) -> str:
    """With an axis of one lane wherever `kept` is false."""
    if all(kept) or not any(kept):
        return value
    return f"{value}[{', '.join(':' if is_kept else 'None' for is_kept in kept)}]"


def _index(tile: Sequence[Axis], place: int) -> str:
    axis = tile[place]
    index = _spread(f"lanes{axis.lanes}", [other == place for other in range(len(tile))])
    return f"({axis.start} + {index})" if axis.start else index


def _mask(tile: Sequence[Axis], along: Sequence[object]) -> str:
    ragged = (i for i, axis in enumerate(tile) if along[i] and axis.size % axis.lanes)
    return " & ".join(f"({_index(tile, place)} < {tile[place].size})" for place in ragged)


def _address(use: Use, step: str = "step") -> str:
    buffer, offset, strides = use.access
    terms = [buffer.name, *[f"{step} * {buffer.name}_step"] * (buffer.role in _BY_STEP)]
    terms += [str(offset)] * bool(offset)
    for place, stride in enumerate(strides):
        terms += [_index(use.tile, place) + f" * {stride}" * (stride != 1)] * bool(stride)
    return " + ".join(terms)


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(filter(None, arguments))})"


def _load(use: Use, step: str = "step") -> str:
    return _call("tl.load", _address(use, step), _mask(use.tile, use.access.strides))


def _rearranged(value: str, source: Use, target: Use) -> str:
    """Between two squeezed uses of one region."""
    before, after = source.order(), target.order()
    if (source.tile, before) == (target.tile, after):
        return value
    if before != sorted(before):
        value = f"tl.permute({value}, {before})"
    value = f"tl.reshape({value}, {lanes_of(target.tile[axis] for axis in after)})"
    if after != sorted(after):
        value = f"tl.permute({value}, {[after.index(axis) for axis in sorted(after)]})"
    return value


class _Memory:
    """Loads and stores, with a barrier between any two that touch an element, if one writes it.

    Even at one point of a nest, since the compiler chooses a lane's threads anew for each.
    """

    def __init__(self, text: Text) -> None:
        self._text, self._pending = text, dict[tuple[Use, bool], None]()

    def _barrier(self) -> None:
        self._text.add("tl.debug_barrier()")
        self._pending.clear()

    def _touch(self, use: Use, writes: bool) -> None:
        if any((writes or wrote) and use.overlaps(other) for other, wrote in self._pending):
            self._barrier()
        self._pending[use, writes] = None

    def load(self, use: Use) -> str:
        self._touch(use, writes=False)
        return _load(use)

    def store(self, use: Use, value: str) -> None:
        self._touch(use, writes=True)
        self._text.add(_call("tl.store", _address(use), value, _mask(use.tile, use.access.strides)))

    def settle(self) -> None:
        """Before the end of a loop or a branch. Another step has other inputs and outputs."""
        if any(use.access.buffer.role not in _BY_STEP for use, _ in self._pending):
            self._barrier()
        self._pending.clear()


class _Variable(NamedTuple):
    name: str
    use: Use
    """The form of its value."""


class _Places(NamedTuple):
    memory: _Memory
    variables: dict[Region, _Variable]
    loaded: dict[Use, str]
    """The inputs that were loaded ahead."""
    lifetimes: dict[Buffer, Lifetime]


class _NestWriter(PointWriter):
    LANGUAGE, DEFINITION = "triton", "{} = {}"

    def __init__(self, text: Text, nest: Nest, places: _Places) -> None:
        super().__init__(text)
        self._tile, self._stores, self._places = tiles.tile_of(nest.shape), nest.stores, places

    def _constant(self, number: float) -> str:
        return _number(number)

    def _variable(self, access: Access) -> _Variable | None:
        return self._places.variables.get(Use(self._tile, access).region())

    def _load(self, access: Access) -> str:
        use = Use(self._tile, access)
        if variable := self._variable(access):
            return _spread(_rearranged(*variable, use.squeezed()), access.strides)
        return f"{self._places.loaded.get(use) or self._places.memory.load(use)}.to(tl.float32)"

    def _write(self, target: Access, value: str) -> None:
        """`value` has just the axes along which `target` moves."""
        use = Use(self._tile, target).squeezed()
        if variable := self._variable(target):
            self._text.add(f"{variable.name} = {_rearranged(value, use, variable.use)}")
        else:
            self._places.memory.store(use, value)

    def _whole(self, value: str) -> str:
        return f"tl.broadcast_to({value}, {lanes_of(self._tile)})" if self._tile else value

    def _walks(self, store: Store) -> list[str]:
        """The loops that a reduction runs through."""
        pairs = zip(self._tile, store.target.strides, strict=True)
        return [axis.start for axis, stride in pairs if axis.start and not stride]

    def _reduce(self, store: Store, value: str) -> None:
        along = [not stride for stride in store.target.strides]
        identity = _number(reduction_of(store).identity)
        if mask := _mask(self._tile, along):
            value = f"tl.where({mask}, {value}, {identity})"
        value = self._whole(value)
        for axis in reversed(list(itertools.compress(range(len(along)), along))):
            # `tl.max` and `tl.min` skip NaN.
            combine = "" if store.reduction == "sum" else f"combine_{store.reduction}"
            value = _call("tl.reduce" if combine else "tl.sum", value, str(axis), combine)
        value = self._named(value)
        if not (walks := self._walks(store)):
            return self._write(store.target, value)
        use = Use(self._tile, store.target).squeezed()
        if variable := self._variable(store.target):
            so_far = _rearranged(*variable, use)
        else:
            stored = self._places.memory.load(use)
            so_far = f"tl.where({' + '.join(walks)} == 0, {identity}, {stored})"
        self._write(store.target, self._combined(store, self._named(so_far), value))

    def write(self) -> None:
        for store in self._stores:
            if self._walks(store) and (variable := self._variable(store.target)):
                first = _number(reduction_of(store).identity, lanes_of(variable.use.tile))
                self._text.add(f"{variable.name} = {first}")
        with contextlib.ExitStack() as loops:
            for size, lanes, start in (axis for axis in self._tile if axis.start):
                loop = f"for {start} in range(0, {size}, {lanes}):"
                loops.enter_context(self._text.indented(loop))
            for store in self._stores:
                value = self._value(store.value)
                if store.reduction:
                    self._reduce(store, value)
                    continue
                self._written[store.target] = value
                if self._places.lifetimes.get(store.target.buffer) is not Lifetime.POINT:
                    self._write(store.target, self._whole(value))
            if any(self._walks(x) and not self._variable(x.target) for x in self._stores):
                self._places.memory.settle()


class Source:
    """The kernel is `scan`. It takes each operand with its `strides_of`, the buffers of
    `handed_on`, the scratch memory, and then `parts`, `length`, the first step and the direction.
    With products, the number of the steps that are done and the stage come last.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._text = program, Text("    ")
        self._memory, self.warps = _Memory(self._text), tiles.warps(program)
        homes = tiles.held(program).items()
        self._variables = {
            region: _Variable(f"{region.buffer.name}_at{region.offset}", use)
            for region, use in homes
        }
        self.handed_on = [x for product in program.products for x in (product.left, product.sums)]
        held = {region.buffer for region in self._variables}
        scratch = [
            buffer
            for buffer, lifetime in program.lifetimes.items()
            if lifetime is Lifetime.STEP or (lifetime is Lifetime.STAGE and buffer not in held)
        ]
        # Each starts a line of the cache.
        sizes = (-(-buffer.size // 32) * 32 for buffer in scratch)
        *starts, self.scratch_size = itertools.accumulate(sizes, initial=0)
        self._scratch = dict(zip(scratch, starts, strict=True))
        self._write_module()

    def __str__(self) -> str:
        return str(self._text)

    def _write_module(self) -> None:
        text, program = self._text, self._program
        text.add("import triton", "import triton.language as tl")
        text.add("from triton.language.extra import libdevice", "", "")
        nests = [nest for stage in program.stages for nest in stage.nests]
        for name in sorted({x.reduction or "sum" for nest in nests for x in nest.stores} - {"sum"}):
            combined = pointwise.OPS[pointwise.REDUCTIONS[name].combine].triton.format("a", "b")
            text.add("@triton.jit", f"def combine_{name}(a, b):", f"    return {combined}", "", "")
        parameters = self._parameters()
        # Then one build serves any batch, length, stride and alignment.
        text.add(f"@triton.jit(do_not_specialize=range({sum(map(len, parameters))}))")
        with text.indented("def scan(", "):"):
            text.add(*(f"{', '.join(line)}," for line in parameters))
        with text.indented("    instance = tl.program_id(0).to(tl.int64)"):
            self._write_pointers()
            is_huge = any(buffer.size >= 1 << 30 for buffer in program.buffers)
            for lanes in sorted({x.lanes for nest in nests for x in tiles.tile_of(nest.shape)}):
                text.add(f"lanes{lanes} = tl.arange(0, {lanes})" + ".to(tl.int64)" * is_huge)
            self._write_stages() if program.products else self._write_all_steps(*program.stages)

    def _parameters(self) -> list[list[str]]:
        program = self._program
        numbers = ["parts", "length", "origin", "direction"]
        numbers += ["done", "stage"] * bool(program.products)
        return [
            *(
                [x.name, *(f"{x.name}_{_STRIDES[dim]}: tl.int64" for dim in strides_of(x, program))]
                for x in program.operands
            ),
            [*(buffer.name for buffer in self.handed_on), "scratch"],
            [f"{name}: tl.int64" for name in numbers],
        ]

    def _write_pointers(self) -> None:
        add = self._text.add
        add("row, part = instance // parts, instance % parts")
        for x in self._program.operands:
            along = (_STRIDES[dim] for dim in strides_of(x, self._program) if dim)
            add(f"{x.name} += {' + '.join(f'{name} * {x.name}_{name}' for name in along)}")
        add(*(f"{x.name} += instance * {x.size}" for x in self.handed_on))
        for buffer, start in self._scratch.items():
            add(f"{buffer.name} = scratch + instance * {self.scratch_size} + {start}")

    def _lasting(self, uses: Iterable[Use]) -> list[_Variable]:
        """Of their variables, those whose values outlive a stage."""
        return [
            self._variables[region]
            for region in dict.fromkeys(use.region() for use in uses)
            if region in self._variables
            if self._program.lifetimes.get(region.buffer, Lifetime.STEP) is Lifetime.STEP
        ]

    def _recall(self, stage: Stage) -> None:
        for name, use in self._lasting(tiles.uses_in(stage.nests)):
            self._text.add(f"{name} = {self._memory.load(use)}")

    def _keep(self, stage: Stage) -> None:
        targets = (Use(tiles.tile_of(x.shape), y.target) for x in stage.nests for y in x.stores)
        for name, use in self._lasting(targets):
            self._memory.store(use, name)

    def _inputs(self, stage: Stage) -> dict[Use, str]:
        """Those to load ahead, with a name for each."""
        uses = dict.fromkeys(tiles.uses_in(stage.nests))
        inputs = [x for x in uses if x.access.buffer.role is Role.INPUT and not x.is_walked()]
        fits = tiles.registers(inputs, self.warps) <= _LOAD_REGISTERS
        return {use: f"loaded{place}" for place, use in enumerate(inputs * fits)}

    def _write_nests(self, stage: Stage, loaded: dict[Use, str]) -> None:
        places = _Places(self._memory, self._variables, loaded, self._program.lifetimes)
        for nest in stage.nests:
            _NestWriter(self._text, nest, places).write()

    def _write_stages(self) -> None:
        *stages, last = self._program.stages
        self._write_stage(last, "(stage == 0) & (done > 0)", "(done - 1)")
        for number, stage in enumerate(stages):
            self._write_stage(stage, f"(stage == {number}) & (done < length)", "done")

    def _write_stage(self, stage: Stage, condition: str, count: str) -> None:
        with self._text.indented(f"if {condition}:"):
            self._text.add(f"step = origin + direction * {count}")
            inputs = self._inputs(stage)
            self._text.add(*(f"{name} = {_load(use)}" for use, name in inputs.items()))
            self._recall(stage)
            self._write_nests(stage, inputs)
            self._keep(stage)
            if not stage.products:
                self._memory.settle()
        self._memory = _Memory(self._text)

    def _load_ahead(self, inputs: dict[Use, str], first: str, ahead: int) -> None:
        """Past the end it loads the last step again. To widen the values would wait for them."""
        steps = [next(self._text.names) for _ in range(ahead if inputs else 0)]
        for place, step in enumerate(steps):
            count = f"tl.minimum({first} + {place}, length - 1)"
            self._text.add(f"{step} = origin + direction * {count}")
        for use, name in inputs.items():
            with self._text.indented(f"next_{name} = (", ")"):
                self._text.add(*(f"{_load(use, step)}," for step in steps))

    def _write_all_steps(self, stage: Stage) -> None:
        text, inputs = self._text, self._inputs(stage)
        each = 2 * tiles.registers(inputs, self.warps)
        ahead = min(max(_LOAD_REGISTERS // each, 1), _MOST_AHEAD) if inputs else 1
        self._load_ahead(inputs, "0", ahead)
        self._recall(stage)
        self._memory.settle()
        with text.indented(f"for done in range(0, length, {ahead}):"):
            text.add(*(f"{name} = next_{name}" for name in inputs.values()))
            self._load_ahead(inputs, f"done + {ahead}", ahead)
            with (
                text.indented(f"for ahead in tl.static_range({ahead}):"),
                text.indented("if done + ahead < length:"),
            ):
                text.add("step = origin + direction * (done + ahead)")
                self._write_nests(stage, {use: f"{name}[ahead]" for use, name in inputs.items()})
                self._memory.settle()
        self._keep(stage)
