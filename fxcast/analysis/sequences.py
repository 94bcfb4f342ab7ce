"""Questions about a node that calls one of fxcast's sequence ops."""

import torch
from torch.fx import Node

from fxcast.analysis import nodes
from fxcast.analysis.nodes import op_name, value
from fxcast.ops import recurrent, rnn_stack
from fxcast.ops.routes import cudnn


def is_sequence(node: Node) -> bool:
    return op_name(node) in recurrent.SEQUENCES and nodes.is_fxcast_op(node)


def is_on_cuda(node: Node) -> bool:
    """False if the graph was traced without values."""
    input = value(node.args[0])
    return input is not None and rnn_stack.is_on_cuda(input)


def steps(sequence: Node) -> int:
    input, batch_sizes, batch_first = *map(value, sequence.args[:2]), sequence.args[10]
    if batch_sizes is not None:
        return batch_sizes.shape[0]
    return input.shape[1 if batch_first and input.dim() == 3 else 0]


def goes_to_cudnn(node: Node, dtype: torch.dtype) -> bool:
    """Whether cuDNN would round a float32 input and state that the graph holds to `dtype`."""
    if not (is_sequence(node) and is_on_cuda(node) and node.args[2]):
        return False
    input = value(node.args[0])
    return input.dtype == torch.float32 and cudnn.takes(steps(node), input.device, dtype)


def plan_half_state(node: Node) -> None:
    node.meta["fxcast_half_state"] = True


def has_half_state(node: Node) -> bool:
    """Whether a sequence is planned as a linear layer is: half goes in, and half comes out."""
    return node.meta.get("fxcast_half_state", False)
