"""A Triton driver with no GPU behind it. A launch compiles the kernel and records the result."""

import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
TENSOR_CORES = ("HMMA", "HGMMA", "UTCHMMA")

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);")


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


class Binary(NamedTuple):
    name: str
    shared_memory: int
    registers: int
    spilled_bytes: int
    instructions: list[Instruction]

    def loop(self):
        """The body of the longest loop."""
        jumps = [
            (int(target[1], 16), address)
            for address, opcode, operands in self.instructions
            if opcode.startswith("BRA") and (target := re.search(r"0x(\w+)\s*$", operands))
        ]
        first, last = max(jumps, key=lambda jump: jump[1] - jump[0])
        return [x for x in self.instructions if first <= x.address <= last]

    def loads(self):
        return [x for x in self.loop() if x.opcode.startswith("LDG.")]

    def stalled_loads(self, work):
        """The loop's loads whose value is read before any opcode that starts with one of `work`."""
        loop = self.loop()
        return [
            load
            for load in self.loads()
            if _is_read_first(load, loop[loop.index(load) + 1 :] + loop, work)
        ]


def _is_read_first(load, following, work):
    first = int(re.search(r"\bR(\d+)", load.operands)[1])
    count = 4 if ".128" in load.opcode else 2 if ".64" in load.opcode else 1
    loaded = {f"R{first + offset}" for offset in range(count)}
    for _, opcode, operands in following:
        sources = operands if opcode.startswith("ST") else operands.partition(",")[2]
        if loaded & set(re.findall(r"\bR\d+", sources)):
            return True
        if opcode.startswith(work):
            return False
    return True


def _disassemble(name, cubin, shared_memory):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        text = subprocess.check_output(
            [tool, "-res-usage", "-sass", file.name],
            env={**os.environ, "PATH": str(tool.parent)},
            stderr=subprocess.DEVNULL,
            text=True,
        )
    registers, stack = (int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("REG", "STACK"))
    code = [Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(text)]
    return Binary(name, shared_memory, registers, stack, code)


class Driver:
    """The architecture stands in for the device's index, by which Triton caches kernels."""

    def __init__(self, architecture):
        self.architecture, self.utils, self.launched = architecture, self, []

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[device]}

    def load_binary(self, name, cubin, shared_memory, device):
        binary = _disassemble(name, cubin, shared_memory)
        most_threads = min(1024, 65536 // binary.registers)
        return object(), binary, binary.registers, binary.spilled_bytes, most_threads

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        # Triton keeps a launcher for good, so it must find the driver of the day.
        def launch(x, y, z, stream, binary, *args):
            triton.runtime.driver.active.launched.append(binary)

        return launch
