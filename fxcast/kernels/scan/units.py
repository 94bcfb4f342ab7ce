"""Find the hidden units of a step, if they meet only in the left operands of its products.

With `n` units, element `i` of a buffer is unit `i % n`'s. A thread can then take some units through
the whole step, with their columns of each gate, as in a stock layer.
"""

import math

from fxcast.formats.panels import WIDTH
from fxcast.kernels.scan.program import Program, Role


def count_units(program: Program) -> int:
    """0 unless they fill whole panels, and none needs another's values, as in a layer norm."""
    if not program.products:
        return 0
    multiples = [x.size for x in program.buffers if x.role in (Role.STATE, Role.TOTAL)]
    for product in program.products:
        multiples += [product.columns, product.pitch * (product.height > 1)]
    for shape, stores in (nest for stage in program.stages for nest in stage.nests):
        # Nothing writes an input, so any unit may read all of it.
        own = [x for store in stores for x in store.accesses() if x.buffer.role is not Role.INPUT]
        if any(x.reduction for x in stores) or any(x.strides[-1:] != (1,) for x in own):
            return 0
        multiples += [shape[-1], *(number for x in own for number in (x.offset, *x.strides[:-1]))]
    units = math.gcd(*multiples)
    return 0 if units % WIDTH else units
