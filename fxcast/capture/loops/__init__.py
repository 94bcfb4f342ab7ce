"""Trace a handwritten loop over time once, as one call of `fxcast.runtime.loops.loop`.

Ranges, the rows of a tensor and lists of outputs stay symbolic while Dynamo traces, and so does
the step's number. Each is one of Dynamo's lazy variables, so any use that is not foreseen here asks
for its real value. That is a misfit: Dynamo starts again, and unrolls the loop as it always has.
"""

import contextlib

from fxcast.torch_internals import patches

_RELIES_ON = (
    "exc:RestartAnalysis",
    "output_graph:OutputGraph.add_graph_finalizer",
    "output_graph:OutputGraph.install_subgraph",
    "output_graph:SubgraphTracer.create_graph_input",
    "output_graph:SubgraphTracer.maybe_lift_tracked_freevar_to_input",
    "symbolic_convert:InstructionTranslator.dispatch_table",
    "symbolic_convert:InstructionTranslatorBase.call_function",
    "symbolic_convert:InstructionTranslatorBase.run",
    "symbolic_convert:InstructionTranslatorBase.step",
    "symbolic_convert:SpeculationLog.clear",
    "variables.lazy:LazyVariableTracker.realize",
)


def _apply(undo: contextlib.ExitStack) -> None:
    # Imported here, so that a torch which lacks what they import is an obstacle and no error.
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    from fxcast.capture.loops import instructions

    run = instructions.with_loops(InstructionTranslatorBase.run)
    patches.replace(undo, InstructionTranslatorBase, "run", run)


PATCH = patches.Patch(
    "Dynamo: trace a loop once",
    "handwritten loops are unrolled",
    _apply,
    [f"torch._dynamo.{path}" for path in _RELIES_ON],
)
