"""Write a program as C++ over the primitives of `csrc/step.h`. It holds numbers, and no names."""

import math
from contextlib import AbstractContextManager

import torch

from fxcast.kernels.scan.program import (
    Access,
    Apply,
    Buffer,
    Expression,
    Lifetime,
    Nest,
    Program,
    Role,
    Stage,
    Store,
    reads,
)
from fxcast.kernels.scan.text import PointWriter, Text, reduction_of
from fxcast.kernels.scan.units import Units, find_units

_TYPES = {torch.float32: "float", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
_STEPS = {Role.INPUT: "step", Role.OUTPUT: "step", Role.LEFT: "step % 2", Role.SUMS: "step % 2"}


def _block(text: Text, opening: str, closing: str = "}") -> AbstractContextManager[None]:
    return text.indented(f"{opening} {{".lstrip(), closing)


def _literal(number: float) -> str:
    if math.isfinite(number):
        return f"{number!r}f"
    return "kNaN" if math.isnan(number) else "kInfinity" if number > 0 else "-kInfinity"


def _identity(store: Store) -> str:
    return _literal(reduction_of(store).identity)


def _line(access: Access) -> str:
    """The address of the first element along the last axis."""
    terms = [f"{stride} * i{axis}" for axis, stride in enumerate(access.strides[:-1]) if stride]
    return " + ".join([access.buffer.name, *[str(access.offset)] * bool(access.offset), *terms])


def _lane_stride(access: Access) -> int:
    return access.strides[-1] if access.strides else 0


class _NestWriter(PointWriter):
    """The last axis runs along the lanes of a vector."""

    LANGUAGE, DEFINITION = "cpp", "const Vector {} = {};"

    def __init__(self, text: Text, nest: Nest, program: Program, units: Units) -> None:
        super().__init__(text)
        self._nest, self._lifetimes, self._units = nest, program.lifetimes, units

    def _load(self, access: Access) -> str:
        if (stride := _lane_stride(access)) == 0:
            return f"broadcast({_line(access)})"
        return f"at.load({_line(access)}{'' if stride == 1 else f', {stride}'})"

    def _constant(self, number: float) -> str:
        return f"splat({_literal(number)})"

    def _write(self, target: Access, value: str) -> None:
        if (stride := _lane_stride(target)) == 0:
            self._text.add(f"put({_line(target)}, {value});")
        elif stride == 1:
            self._text.add(f"at.store({_line(target)}, {value});")
        else:
            self._text.add(f"scatter(at, {_line(target)}, {stride}, {value});")

    def _add_to_memory(self, store: Store, value: str) -> None:
        self._write(store.target, self._combined(store, self._load(store.target), value))

    def _point(self, accumulators: dict[Store, str]) -> None:
        for store in self._nest.stores:
            value = self._value(store.value)
            if name := accumulators.get(store):
                padded = f"inside(at, {value}, {_identity(store)})"
                self._text.add(f"{name} = {self._combined(store, name, padded)};")
            elif store.reduction:
                self._add_to_memory(store, value)
            else:
                self._written[store.target] = value
                if self._lifetimes.get(store.target.buffer) is not Lifetime.POINT:
                    self._write(store.target, value)

    def _lanes(self) -> None:
        text, stores = self._text, self._nest.stores
        along = (x for x in stores if x.reduction and not _lane_stride(x.target))
        accumulators = {store: f"all{place}" for place, store in enumerate(along)}
        text.add(*(f"Vector {name} = splat({_identity(x)});" for x, name in accumulators.items()))
        for access in (x for store in stores for x in reads(store.value) if not _lane_stride(x)):
            self._value(access)  # The compiler cannot tell that the loop's stores leave it alone.
        size, units = self._nest.shape[-1], self._units
        is_divided = self._nest in units.nests
        loop = f"for_units<{size}, {units.size}>(units" if is_divided else f"for_vectors({size}"
        with _block(text, f"{loop}, [&](Lanes at)", "});"):
            self._point(accumulators)
        for store, name in accumulators.items():
            combine = f"[](Vector a, Vector b) {{ return {self._combined(store, 'a', 'b')}; }}"
            if all(store.target.strides[:-1]):
                self._write(store.target, f"across({name}, {combine})")
            else:
                self._add_to_memory(store, f"across({name}, {combine})")

    def write(self) -> None:
        shape, stores = self._nest
        for store in stores:
            if store.reduction and not all(store.target.strides[:-1]):
                buffer = store.target.buffer
                self._text.add(f"std::fill_n({buffer.name}, {buffer.size}, {_identity(store)});")
        loops = (
            f"for (Index i{i} = 0; i{i} < {size}; ++i{i})" for i, size in enumerate(shape[:-1])
        )
        with _block(self._text, " ".join(loops)):
            self._lanes() if shape else self._point({})


def _pointer(buffer: Buffer) -> str:
    """Only operands are stored in half."""
    name = _TYPES[buffer.dtype] if buffer.role in (Role.INPUT, Role.OUTPUT) else "float"
    place = f"{_STEPS.get(buffer.role, 0)}, row"
    return f"{name}* {buffer.name} = slots[{buffer.number}].at<{name}>({place});"


def _work(expression: Expression) -> int:
    return 1 + sum(map(_work, expression.operands)) if isinstance(expression, Apply) else 0


class _ProgramWriter:
    def __init__(self, text: Text, program: Program) -> None:
        self._text, self._program, self._units = text, program, find_units(program)

    def _stage(self, number: int, stage: Stage) -> None:
        text, program = self._text, self._program
        used = {x.buffer for nest in stage.nests for store in nest.stores for x in store.accesses()}
        in_memory = (x for x in program.buffers if program.lifetimes.get(x) is not Lifetime.POINT)
        parameters = "const Slot* slots, Index step, Index row, Range units"
        with _block(text, f"FXCAST_STAGE stage{number}({parameters})"):
            text.add(*(_pointer(buffer) for buffer in in_memory if buffer in used))
            for nest in stage.nests:
                _NestWriter(text, nest, program, self._units).write()
        text.add("")

    def _tables(self) -> None:
        text, program, units = self._text, self._program, self._units
        with _block(text, "const Program::Buffer kBuffers[] =", "};"):
            for buffer in program.buffers:
                lifetime = program.lifetimes.get(buffer)
                role = "kept" if lifetime is Lifetime.STEP else buffer.role.value
                text.add(f"{{Role::{role}, {0 if lifetime is Lifetime.POINT else buffer.size}}},")
        with _block(text, "const Program::Product kProducts[] =", "};"):
            for number, stage in enumerate(program.stages):
                for x in stage.products:
                    fields = (
                        number,
                        x.weight,
                        x.left.number,
                        x.sums.number,
                        x.height,
                        x.depth,
                        x.columns,
                    )
                    text.add(f"{{{', '.join(map(str, fields))}}},")
            text.add("{},")
        nests = [nest for stage in program.stages for nest in stage.nests]
        work = sum(
            math.prod(shape) * (1 + _work(x.value)) for shape, stores in nests for x in stores
        )
        tables = f"kBuffers, {len(program.buffers)}, kProducts, {len(program.products)}"
        text.add(f'extern "C" const Program fxcast_program{{{tables}, {work}, {units.size}, run}};')

    def write(self) -> None:
        text, program = self._text, self._program
        text.add('#include "step.h"', "", "namespace fxcast {", "")
        for number, stage in enumerate(program.stages):
            self._stage(number, stage)
        steps = "for (Index step = 0; step < frame.steps; ++step)"
        with _block(text, "static void run(Frame& frame)"), _block(text, steps):
            for number, stage in enumerate(program.stages):
                call = f"stage{number}(frame.slots, step, row, frame.units);"
                text.add(f"for (Index row = 0; row < frame.rows; ++row) {call}")
                text.add(*[f"frame.multiply({number}, step);"] * bool(stage.products))
        text.add("")
        self._tables()
        text.add("", "}  // namespace fxcast")


def source(program: Program) -> str:
    text = Text("  ")
    _ProgramWriter(text, program).write()
    return str(text)
