"""Find the hidden units of a step, if they meet only in the left operands of its products.

With `n` units, element `i` of a state, or of what follows from one, is unit `i % n`'s. A thread can
then take some units through the whole step, with their columns of each gate, as in a stock layer.
"""

import math
from typing import NamedTuple

from fxcast.formats.panels import WIDTH
from fxcast.kernels.scan.program import Nest, Program, Role


class Units(NamedTuple):
    size: int = 0
    """0 if there are none."""
    nests: frozenset[Nest] = frozenset()
    """Those that go unit by unit. The others follow from the inputs alone, as a mask does."""


def find_units(program: Program) -> Units:
    """There are none unless they fill whole panels, and no unit reads another's values."""
    if not program.products:
        return Units()
    divided = {x for x in program.buffers if x.role not in (Role.INPUT, Role.TEMPORARY)}
    multiples = [x.size for x in divided if x.role in (Role.STATE, Role.TOTAL)]
    for product in program.products:
        multiples += [product.columns, product.pitch * (product.height > 1)]
    nests = set[Nest]()
    for nest in (nest for stage in program.stages for nest in stage.nests):
        accesses = [access for store in nest.stores for access in store.accesses()]
        if divided.isdisjoint(access.buffer for access in accesses):
            continue
        nests.add(nest)
        divided.update(store.target.buffer for store in nest.stores)
        own = [access for access in accesses if access.buffer in divided]
        if any(x.reduction for x in nest.stores) or any(x.strides[-1:] != (1,) for x in own):
            return Units()
        multiples += [nest.shape[-1], *(n for x in own for n in (x.offset, *x.strides[:-1]))]
    size = math.gcd(*multiples)
    return Units() if size % WIDTH else Units(size, frozenset(nests))
