"""apex.amp's annotations: say in which precision a function or a module class runs.

In a graph that fxcast compiles, everything inside runs under the rule, and results keep their
dtype. In eager code the rules do nothing until `init()`; from then on they cast their arguments.
"""

from fxcast.amp._decorators import disable_casts, float_function, half_function, promote_function
from fxcast.amp._registration import (
    init,
    register_float_function,
    register_float_module,
    register_half_function,
    register_promote_function,
    reset,
)

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "promote_function",
    "register_float_function",
    "register_float_module",
    "register_half_function",
    "register_promote_function",
    "reset",
]
