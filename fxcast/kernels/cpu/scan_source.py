"""Write a program as C++ over the primitives of `csrc/step.h`. It holds numbers, and no names."""

import contextlib
import math
from collections.abc import Iterator

import torch

from fxcast.kernels.scan import pointwise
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

_TYPES = {torch.float32: "float", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
_STEPS = {Role.INPUT: "step", Role.OUTPUT: "step", Role.SUMS: "step % 2"}


class _Text:
    def __init__(self) -> None:
        self.lines, self._depth = list[str](), 0

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.add(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add(closing)


def _literal(number: float) -> str:
    if math.isfinite(number):
        return f"{number!r}f"
    return "kNaN" if math.isnan(number) else "kInfinity" if number > 0 else "-kInfinity"


def _combined(store: Store, one: str, other: str) -> str:
    return pointwise.OPS[pointwise.REDUCTIONS[store.reduction or ""].combine].cpp.format(one, other)


def _identity(store: Store) -> str:
    return _literal(pointwise.REDUCTIONS[store.reduction or ""].identity)


def _line(access: Access) -> str:
    """The address of the first element along the last axis."""
    terms = [f"{stride} * i{axis}" for axis, stride in enumerate(access.strides[:-1]) if stride]
    return " + ".join([access.buffer.name, *[str(access.offset)] * bool(access.offset), *terms])


def _lane_stride(access: Access) -> int:
    return access.strides[-1] if access.strides else 0


class _NestWriter:
    """The last axis runs along the lanes of a vector."""

    def __init__(self, text: _Text, nest: Nest, program: Program) -> None:
        self._text, self._nest, self._lifetimes = text, nest, program.lifetimes
        self._names, self._written = dict[str, str](), dict[Access, str]()

    def _named(self, code: str) -> str:
        if code not in self._names:
            self._names[code] = f"v{len(self._names)}"
            self._text.add(f"const Vector {self._names[code]} = {code};")
        return self._names[code]

    def _load(self, access: Access) -> str:
        if (stride := _lane_stride(access)) == 0:
            return f"broadcast({_line(access)})"
        return f"at.load({_line(access)}{'' if stride == 1 else f', {stride}'})"

    def _value(self, expression: Expression) -> str:
        if isinstance(expression, Access):
            return self._written.get(expression) or self._named(self._load(expression))
        if isinstance(expression, Apply):
            operands = map(self._value, expression.operands)
            return self._named(pointwise.OPS[expression.op].cpp.format(*operands))
        return self._named(f"splat({_literal(expression)})")

    def _write(self, target: Access, value: str) -> None:
        if (stride := _lane_stride(target)) == 0:
            self._text.add(f"put({_line(target)}, {value});")
        elif stride == 1:
            self._text.add(f"at.store({_line(target)}, {value});")
        else:
            self._text.add(f"scatter(at, {_line(target)}, {stride}, {value});")

    def _add_to_memory(self, store: Store, value: str) -> None:
        self._write(store.target, _combined(store, self._load(store.target), value))

    def _point(self, accumulators: dict[Store, str]) -> None:
        for store in self._nest.stores:
            value = self._value(store.value)
            if name := accumulators.get(store):
                padded = f"inside(at, {value}, {_identity(store)})"
                self._text.add(f"{name} = {_combined(store, name, padded)};")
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
        with text.block(f"for_vectors({self._nest.shape[-1]}, [&](Lanes at)", "});"):
            self._point(accumulators)
        for store, name in accumulators.items():
            combine = f"[](Vector a, Vector b) {{ return {_combined(store, 'a', 'b')}; }}"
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
        with self._text.block(" ".join(loops)):
            self._lanes() if shape else self._point({})


def _pointer(buffer: Buffer) -> str:
    """Only operands are stored in half."""
    name = _TYPES[buffer.dtype] if buffer.role in (Role.INPUT, Role.OUTPUT) else "float"
    place = f"{_STEPS.get(buffer.role, 0)}, row"
    return f"{name}* {buffer.name} = slots[{buffer.number}].at<{name}>({place});"


def _write_stage(text: _Text, number: int, stage: Stage, program: Program) -> None:
    used = {x.buffer for nest in stage.nests for store in nest.stores for x in store.accesses()}
    in_memory = (x for x in program.buffers if program.lifetimes.get(x) is not Lifetime.POINT)
    with text.block(f"FXCAST_STAGE stage{number}(const Slot* slots, Index step, Index row)"):
        text.add(*(_pointer(buffer) for buffer in in_memory if buffer in used))
        for nest in stage.nests:
            _NestWriter(text, nest, program).write()
    text.add("")


def _work(expression: Expression) -> int:
    return 1 + sum(map(_work, expression.operands)) if isinstance(expression, Apply) else 0


def _write_tables(text: _Text, program: Program) -> None:
    with text.block("const Program::Buffer kBuffers[] =", "};"):
        for buffer in program.buffers:
            lifetime = program.lifetimes.get(buffer)
            role = "kept" if lifetime is Lifetime.STEP else buffer.role.value
            text.add(f"{{Role::{role}, {0 if lifetime is Lifetime.POINT else buffer.size}}},")
    with text.block("const Program::Product kProducts[] =", "};"):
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
    work = sum(math.prod(shape) * (1 + _work(x.value)) for shape, stores in nests for x in stores)
    whole = f"kBuffers, {len(program.buffers)}, kProducts, {len(program.products)}, {work}, run"
    text.add(f'extern "C" const Program fxcast_program{{{whole}}};')


def source(program: Program) -> str:
    text = _Text()
    text.add('#include "step.h"', "", "namespace fxcast {", "")
    for number, stage in enumerate(program.stages):
        _write_stage(text, number, stage, program)
    steps = "for (Index step = 0; step < frame.steps; ++step)"
    with text.block("static void run(Frame& frame)"), text.block(steps):
        for number, stage in enumerate(program.stages):
            call = f"stage{number}(frame.slots, step, row);"
            text.add(f"for (Index row = 0; row < frame.rows; ++row) {call}")
            text.add(*[f"frame.multiply({number}, step);"] * bool(stage.products))
    text.add("")
    _write_tables(text, program)
    text.add("", "}  // namespace fxcast", "")
    return "\n".join(text.lines)
