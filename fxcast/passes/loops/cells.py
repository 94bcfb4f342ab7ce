"""Open the stock cells of a step into products, which can be moved and deferred like any other."""

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxcast.analysis import autocast, nodes, recurrences
from fxcast.analysis.autocast import Region
from fxcast.analysis.loops import Loop
from fxcast.analysis.nodes import op_name, value
from fxcast.cells.call import CELL_OF, STEPS, Call
from fxcast.passes import builder
from fxcast.passes.lower import next_state, open_step, step_call
from fxcast.runtime import casts


def _open_layers(node: Node, half: torch.dtype | None) -> None:
    with builder.splicing(node) as splicer:
        call = Call.of(op_name(node), splicer.proxies(node.args))
        hidden, last = call.input.squeeze(int(call.batch_first)), []
        count = len(call.weights) // call.layers
        for layer in range(call.layers):
            if layer and call.train and call.dropout:
                hidden = F.dropout(hidden, call.dropout)
            weights = call.weights[layer * count : (layer + 1) * count]
            biases, state = call.biases[2 * layer : 2 * layer + 2], [x[layer] for x in call.state]
            hidden, *cell = next_state(call.cell, hidden, state, weights, biases, half)
            hidden = F.linear(hidden, weights[2]) if count == 3 else hidden
            last.append([hidden, *cell])
        output = torch.stack([hidden], int(call.batch_first))
        splicer.finish((output, *map(torch.stack, zip(*last, strict=True))))


def open_cells(loop: Loop, outermost: Region | None) -> None:
    around = dict(autocast.nested(loop.node.graph, outermost))[loop.node]
    for node, regions in autocast.nested(loop.graph, *around):
        if op_name(node) not in CELL_OF:
            continue
        traced = nodes.tensors_in([value(x) for x in (node, *node.all_input_nodes)])
        dtypes = {x.dtype for x in traced}
        name, half = op_name(node), next(iter(dtypes.intersection(casts.HALF_DTYPES)), None)
        if len(dtypes) != 1 or (half and any(region.enabled for region in regions)):
            continue  # Autocast would give the parts other dtypes than it gave the op.
        if recurrences.is_sequence(node):
            if recurrences.takes_one_step(node):
                _open_layers(node, half)
        elif recurrences.is_step(node):
            open_step(node, recurrences.call_of(node), half)
        elif name in STEPS and nodes.spelling(node) == name and (call := step_call(node, name)):
            open_step(node, call, half)
