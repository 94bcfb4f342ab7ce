"""Which rule of `fxcast.amp` each node runs under, written where the planner reads it."""

from torch.fx import GraphModule


def annotate(gm: GraphModule) -> None:
    """Set `node.meta["custom"]["fxcast"]` on every node that runs under a rule."""
