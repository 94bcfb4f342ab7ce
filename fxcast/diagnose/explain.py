"""The report of a model that has not been compiled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxcast.diagnose.tracing import Traced, as_call, tracing
from fxcast.policy import Policy, resolve
from fxcast.reporting import GraphRecord, Report


def explain(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    policy: Policy | None = None,
) -> Report:
    """What the backend would do to `model(*args, **kwargs)`, in the current grad mode.

    The model runs once, in float32, so that the graphs after a break are found. Its state, the
    arguments, the random generators and what Dynamo has compiled are left as they were.

    Args:
        model: a module or a function.
        args, kwargs: its arguments. A single tensor, or a dict of keywords, will do for `args`.
        policy: by default, `Policy()`.
    """
    chosen, call = resolve(policy, {}), as_call(args, kwargs)
    records: dict[Traced, GraphRecord] = {}

    def plan_and_run(graph: Traced, inputs: Sequence[Any]) -> Any:
        if graph not in records:
            records[graph] = graph.rewrite(inputs, chosen).meta["fxcast_record"]
        return graph.original(*inputs)

    with tracing(model) as tracer, tracer.running(call, plan_and_run):
        return Report(records.values())
