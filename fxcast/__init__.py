"""Mixed precision for torch.compile and FX.

`torch.compile(model, backend="fxcast")` needs no import. `transform` does the same for a graph.
"""

from fxcast import amp, nn, trainer_support
from fxcast.cache import clear_cache
from fxcast.diagnose.calibrate import calibrate
from fxcast.diagnose.compare import compare
from fxcast.diagnose.explain import explain
from fxcast.pipeline import transform
from fxcast.policy import Policy
from fxcast.reporting import report

__all__ = [
    "Policy",
    "amp",
    "calibrate",
    "clear_cache",
    "compare",
    "explain",
    "nn",
    "report",
    "transform",
]

trainer_support.install()
