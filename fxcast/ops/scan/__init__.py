"""`fxcast::scan`: a step that runs once for each row, in one op that no compiler unrolls.

    scan(step, length, states, rows, constants, sizes) -> [*last_states, *stacked_outputs]

`step` is a key from `register`. `random_scan` is the same op for a step that draws random numbers.
Each has a variant `_from_host`, which reads CPU tensors on a GPU and stays out of CUDA graphs.
"""

from fxcast.ops import library
from fxcast.ops.scan import autograd
from fxcast.ops.scan.op import VARIANTS, call, random_scan, scan
from fxcast.ops.scan.registry import passes_of, register, step_of

__all__ = ["call", "passes_of", "random_scan", "register", "scan", "step_of"]

for _op in VARIANTS.values():
    library.differentiate(_op, autograd.record, autograd.plain_loop)
