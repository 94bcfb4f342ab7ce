"""A list of outputs that outlives the graph is made after it, from the stacked rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction

from fxcast.capture.loops import dynamo
from fxcast.capture.loops.dynamo import Variable


@torch.compiler.disable
def items_of(rows: Tensor, last: Tensor | None) -> list[Tensor]:
    """Each with memory of its own, as in eager code, so that it may be written."""
    with torch.enable_grad():
        items = [row.clone() for row in rows.unbind()]
    return items if last is None else [*items[:-1], last]


class EscapingList(variables.VariableTracker):
    def __init__(self, parts: Sequence[Variable | tuple[Variable, Variable | None]]) -> None:
        """Each part is an item, or the arguments of `items_of`."""
        super().__init__()
        self.parts = list(parts)

    def python_type(self) -> type:
        return list

    def reconstruct(self, codegen: Any) -> None:
        codegen.append_output(create_instruction("BUILD_LIST", arg=0))
        for part in self.parts:
            if type(part) is tuple:
                codegen.add_push_null(lambda: codegen.load_import_from(__name__, "items_of"))
                codegen.foreach(dynamo.constant(None) if x is None else x for x in part)
                codegen.extend_output(create_call_function(2, False))
            else:
                codegen(part)
            adds = "LIST_EXTEND" if type(part) is tuple else "LIST_APPEND"
            codegen.append_output(create_instruction(adds, arg=1))
