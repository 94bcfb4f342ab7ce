"""Questions about a node that calls one of fxcast's ops for a step or a sequence."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from fxcast.analysis import nodes
from fxcast.analysis.nodes import op_name, value
from fxcast.cells import CELLS
from fxcast.cells.call import STEPS, Call
from fxcast.ops import rnn_stack
from fxcast.ops.routes import cudnn
from fxcast.torch_internals import fakes


def is_sequence(node: Node) -> bool:
    return op_name(node) in CELLS and nodes.is_fxcast_op(node)


def is_step(node: object) -> bool:
    return isinstance(node, Node) and op_name(node) in STEPS and nodes.is_fxcast_op(node)


def call_of(node: Node) -> Call:
    return Call.of(op_name(node), node.args)


def traced_call(node: Node) -> Call:
    traced = map_arg(node.args, lambda operand: fakes.outside_transforms(value(operand)))
    return Call.of(op_name(node), traced)


def is_on_cuda(node: Node) -> bool:
    """False if the graph was traced without values."""
    input = value(call_of(node).input)
    return input is not None and rnn_stack.is_on_cuda(input)


def steps(node: Node) -> int:
    call = traced_call(node)
    return (call.steps_first() if call.batch_sizes is None else call.batch_sizes).shape[0]


def takes_one_step(node: Node) -> bool:
    """Whether a sequence op takes a single step forward, from a state that it is given."""
    call = call_of(node)
    return (
        call.batch_sizes is None
        and call.bidirectional is False
        and bool(call.state)
        and value(call.input).dim() == 3
        and not any(isinstance(x, Node) for x in (call.layers, call.dropout, call.batch_first))
        and statically_known_true(steps(node) == 1)
    )


def goes_to_cudnn(node: Node, dtype: torch.dtype) -> bool:
    """Whether cuDNN would round a float32 input and state that the graph holds to `dtype`."""
    if not (is_sequence(node) and is_on_cuda(node) and call_of(node).state):
        return False
    input = value(call_of(node).input)
    return input.dtype == torch.float32 and cudnn.takes(steps(node), input.device, dtype)


def plan_half_state(node: Node) -> None:
    node.meta["fxcast_half_state"] = True


def has_half_state(node: Node) -> bool:
    """Whether a sequence is planned as a linear layer is: half goes in, and half comes out."""
    return node.meta.get("fxcast_half_state", False)
