"""Why capture left a loop for Dynamo to unroll, and what its author could change."""

import enum
from typing import NamedTuple

from torch.fx import GraphModule, Node

_KEY = "fxcast_unrolled"


class Reason(enum.Enum):
    BRANCH = (
        "it branches on the step's number, and not just for the first or the last step",
        "Choose between tensors with torch.where",
    )
    NUMBER = (
        "Python needs the value of a number that changes from step to step",
        "Use it only to index tensors and in arithmetic with them, or take it from a tensor",
    )
    INDEX = (
        "it takes a slice whose width changes, or an index that may be out of range",
        "Take a slice of one width, and mask it",
    )
    STATE = (
        "a value that one step leaves for the next changes its shape or type",
        "Give the state one shape and dtype, and mask what has ended",
    )
    ORDER = (
        "each step changes the order of a state's dimensions in memory",
        "End the step with contiguous()",
    )
    SIDE_EFFECT = (
        "each step changes Python state other than tensors, local counters and lists of outputs",
        "Keep that state in a tensor, or change it outside the loop",
    )
    ITERATOR = (
        "its steps can reach an iterator or a generator",
        "Take the items before the loop, and stack them",
    )
    EXIT = (
        "it leaves early",
        "Run every step, and mask those after the end",
    )
    OUTPUTS = (
        "its list of outputs is needed as a list",
        "Append tensors of one shape, read only those at the ends, and stack or cat them later",
    )
    KIND_OF_OUTPUT = (
        "what it adds to a list is neither tensors of one shape nor flat tuples of such tensors",
        "Use one list for each tensor",
    )
    OUTER_LIST = (
        "it adds to a list that was made outside the graph, or before a graph break",
        "Make the list just before the loop, and take a length out of a tensor before that",
    )
    TEST = (
        "it ends by another test than that of a counter against a bound",
        "Loop over a range",
    )
    WRITE = (
        "it writes in place to memory that another name, or the slice of another step, reaches too",
        "Carry the value in a variable, and assign a new tensor to it",
    )
    STATISTICS = (
        "each step updates running statistics, or calls something that may write to its operands",
        "Move that call out of the loop",
    )
    TRANSFORM = (
        "each step takes a derivative with torch.func",
        "Write that derivative out, or take it for all the steps at once",
    )
    PARAMETER = (
        "it writes to a parameter while gradients are recorded",
        "Run the whole loop under torch.no_grad, or carry the value in a variable",
    )
    ALIAS = (
        "one of its results shares memory with a tensor that is written or hooked later",
        "Clone the result",
    )
    ITEM = (
        "an item from the middle of its list outlives the graph, and is a view or has another name",
        "Clone the item",
    )
    OWN_TENSOR = (
        "a state, or a tensor that a step has made, is indexed by the step's number and written",
        "Use torch.where with a mask of the step's place, or write into one tensor from outside",
    )
    FLOAT = (
        "a float that its steps change is read afterwards",
        "Keep that number in a tensor",
    )
    TENSOR = (
        "it depends on a tensor's identity, hooks, subclass or values",
        "Keep the steps to plain tensors and ops whose shapes are known",
    )
    UNTRACEABLE = (
        "one step cannot be traced as a graph",
        "Remove the graph break, which TORCH_LOGS=graph_breaks shows",
    )
    SEQUENCE = (
        "its items are needed one by one",
        "Loop over the range or the tensor itself, or through zip, enumerate and reversed",
    )

    def __init__(self, because: str, way_out: str) -> None:
        self.because, self.way_out = because, way_out


class Unrolled(NamedTuple):
    source: str
    """`file:line` of the loop."""
    reason: Reason
    detail: str

    def __str__(self) -> str:
        kind = "sequence" if self.reason is Reason.SEQUENCE else "loop"
        detail = f" ({self.detail})" if self.detail else ""
        return (
            f"The {kind} at {self.source} is traced step by step, and again for each new length, "
            f"because {self.reason.because}{detail}. {self.reason.way_out}."
        )


class ListAtBreak(NamedTuple):
    source: str

    def __str__(self) -> str:
        return (
            f"The loop at {self.source} leaves a list that is kept over a graph break. Code that "
            "reads it there is compiled again for each new length. Stack the list before the break."
        )


def attach(node: Node, note: Unrolled | ListAtBreak) -> None:
    node.meta[_KEY] = (*node.meta.get(_KEY, ()), str(note))


def notes_on(gm: GraphModule) -> list[str]:
    graphs = (module.graph for module in gm.modules() if isinstance(module, GraphModule))
    return [note for graph in graphs for node in graph.nodes for note in node.meta.get(_KEY, ())]
