"""The `torch.autocast` blocks that the user's own program has around a node."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from fxcast.analysis import nodes
from fxcast.analysis.nodes import op_name


class Region(NamedTuple):
    """One block, by the arguments of `torch.autocast`."""

    device: str
    enabled: bool
    dtype: torch.dtype | None = None


def of_caller() -> list[Region]:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return [Region(device, True, torch.get_autocast_dtype(device)) for device in enabled]


def nested(graph: Graph, *around: Region | None) -> Iterator[tuple[Node, Sequence[Region]]]:
    """Each call with the regions that it is in, from the outermost."""
    entered = list[Region]()
    for node in list(graph.nodes):
        if op_name(node) == "_enter_autocast":
            device, dtype = nodes.argument(node, 0, "device_type"), nodes.argument(node, 1, "dtype")
            entered.append(Region(device, nodes.argument(node, 2, "enabled", True), dtype))
        elif op_name(node) == "_exit_autocast" and entered:
            entered.pop()
        elif nodes.is_call(node):
            yield node, (*filter(None, around), *entered)


def innermost(graph: Graph, around: Region | None) -> dict[Node, Region]:
    """The region that decides for each call that has one. A disabled one does on any device."""
    found = {}
    for node, regions in nested(graph, around):
        device = nodes.device_of(node) if regions else None
        for region in regions:
            if not region.enabled or device is None or device.type == region.device:
                found[node] = region
    return found
