"""apex.amp's interface: training, and annotations that say in which precision code runs.

In a graph that fxcast compiles, everything inside runs under the rule, and results keep their
dtype. In eager code the rules do nothing until `init()`; from then on they cast their arguments.
"""

from fxcast.amp._apex import (
    init,
    initialize,
    load_state_dict,
    master_params,
    scale_loss,
    state_dict,
)
from fxcast.amp._decorators import disable_casts, float_function, half_function, promote_function
from fxcast.amp._missing import missing as _missing_name
from fxcast.amp._registration import (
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
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_float_module",
    "register_half_function",
    "register_promote_function",
    "reset",
    "scale_loss",
    "state_dict",
]


def __getattr__(name: str) -> object:
    raise _missing_name(name)
