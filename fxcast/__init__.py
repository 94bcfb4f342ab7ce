"""Mixed precision for torch.compile and FX.

`torch.compile(model, backend="fxcast")` needs no import. `transform` does the same for a graph.
"""

from fxcast import _old_names, amp, nn
from fxcast.deploy import exporting as _exporting
from fxcast.deploy.exporting import export
from fxcast.deploy.freezing import freeze
from fxcast.diagnose.calibrate import calibrate
from fxcast.diagnose.compare import compare
from fxcast.diagnose.explain import explain
from fxcast.enabled import disable, enable
from fxcast.integrations import accelerate
from fxcast.pipeline import transform
from fxcast.policy import Policy
from fxcast.reporting import report
from fxcast.runtime.cache import clear_cache

__all__ = [
    "Policy",
    "amp",
    "calibrate",
    "clear_cache",
    "compare",
    "disable",
    "enable",
    "explain",
    "export",
    "freeze",
    "nn",
    "report",
    "transform",
]

_old_names.install()
_exporting.install()
accelerate.install()
