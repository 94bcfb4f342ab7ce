"""Trace a model once, then run it many times with other versions of its graphs."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.utils.rnn import PackedSequence

from fxcast import pipeline
from fxcast.analysis import frozen_models
from fxcast.analysis.autocast import Region
from fxcast.analysis.facts import Target
from fxcast.analysis.methods import is_product_layer
from fxcast.analysis.scopes import Scopes
from fxcast.capture import given_layers
from fxcast.diagnose.closures import parts_of
from fxcast.diagnose.snapshot import Snapshot
from fxcast.enabled import leftovers
from fxcast.enabled.entries import session_of
from fxcast.enabled.products import Product
from fxcast.enabled.session import scopes_of_frame
from fxcast.enabled.state import current
from fxcast.errors import warn
from fxcast.passes.mark_rules import mark_module
from fxcast.policy import Policy, PolicyOrPath, auto, options, resolve
from fxcast.policy.options import Options
from fxcast.reporting.records import GiveUp, record_of
from fxcast.torch_internals import backends, checkpoints, fx_graphs, nn_modules

# Enough for a cache that holds caches that hold layers.
_ARGUMENT_DEPTH = 4


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def as_call(args: Any, kwargs: Mapping[str, Any] | None = None) -> Call:
    """A tuple or list is the positional arguments, a dict the keywords, all else one argument."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, got {type(kwargs).__name__}. "
            "Give the positional arguments as one tuple"
        )
    if isinstance(args, Mapping) and kwargs is None:
        return Call((), dict(args))
    is_many = isinstance(args, tuple | list) and not isinstance(args, PackedSequence)
    return Call(tuple(args) if is_many else () if args is None else (args,), dict(kwargs or {}))


def options_in(model: object) -> list[Options]:
    """With which the model and its parts are enabled or compiled. Never empty."""
    parts = parts_of(model) or [model]
    # Dynamo traces through a compiled part, but an enabled one compiles itself.
    enabled = [session.options for session in map(session_of, parts) if session]
    compiled = filter(None, (options.of_compiler(backends.compiler_of(x)) for x in parts))
    own = options.of_compiler(backends.compiler_of(model))
    if enabled and session_of(inspect.unwrap(_unwrapped(model), stop=session_of)):
        return enabled
    return [*([own] if own else compiled), *enabled] or [Options(Policy(), "eager")]


def own_policy(model: object) -> Policy:
    """That with which the model, or else its first part, is compiled, enabled or frozen."""
    return _as_frozen(model, options_in(model)[0].policy)


def policy_for(model: object, given: PolicyOrPath | None) -> Policy:
    """One policy for the whole model: the given one, or its own."""
    if given is not None:
        return _as_frozen(model, resolve(given, {}))
    if len({chosen.policy for chosen in options_in(model)}) > 1:
        warn("Parts of this model have different policies, and the first is used. Pass policy.")
    return own_policy(model)


def _as_frozen(model: object, policy: Policy) -> Policy:
    if not isinstance(root := _unwrapped(model), nn.Module):
        return policy
    # The weights of a frozen part decide only for the graphs that read them.
    return frozen_models.policy_for(root, policy, ())


def _unwrapped(model: Any) -> Any:
    from fxcast.torch_internals.frames import unwrapped

    return unwrapped(model)


def settled_for(model: object, policy: Policy, calls: Sequence[Call]) -> Policy:
    """With the one dtype that "auto" means where the model and its arguments are."""
    if policy.dtype != auto.AUTO:
        return policy
    modules = (part for part in parts_of(model) if isinstance(part, nn.Module))
    tensors: list[Any] = [x for module in modules for x in module.parameters(recurse=False)]
    fx_graphs.map_tensors(tensors.append, calls)
    return auto.settled(policy, tensors)


class Traced:
    """One graph, as the backend would have got it, or one product in uncompiled code."""

    def __init__(
        self, gm: GraphModule, scopes: Scopes, region: Region | None, is_compiled: bool = True
    ) -> None:
        self.is_compiled = is_compiled
        self.enabled_with = current.running.session.options if current.running else None
        self.original = fx_graphs.copy_graph_module(gm)
        # The rule of a caller across a graph break is known only while Dynamo compiles.
        mark_module(self.original)
        self.original.recompile()
        self._scopes, self._region = scopes, region

    def forget_model(self) -> None:
        self._scopes = Scopes(None)

    def rewrite(
        self,
        inputs: Sequence[Any],
        policy: Policy,
        half: bool = True,
        target: Target = Target.COMPILER,
    ) -> GraphModule:
        """Without `half`, a graph with the same nodes, each in the dtype it was traced with."""
        region = self._region if half else Region("cpu", enabled=False)
        module = pipeline.rewrite(self.original, inputs, policy, target, self._scopes, region)
        checkpoints.replay_draws(module, is_selective=False)
        return module


Runner = Callable[[Traced, Sequence[Any]], Any]
"""Gives a graph's outputs from its inputs."""


class Tracer:
    """A Dynamo backend whose graphs do what the current `Runner` says."""

    def __init__(self, model: Callable[..., Any], keeps_weights: bool) -> None:
        from fxcast import backend

        # The capture hooks look for fxcast's backend under this name, as in torch's own wrappers.
        self.compiler_fn = backend.fxcast
        self.model = model
        self.snapshot = Snapshot(keeps_weights)
        self.snapshot.add(model, depth=1)
        self._graphs: list[Traced] = []
        self._products: dict[object, Traced] = {}
        self._read: set[int] = set()
        """The `id` of each parameter that a graph takes."""
        self._current = threading.local()
        self.give_ups: list[GiveUp] = []

    def __deepcopy__(self, memo: object) -> "Tracer":
        """Lightning wraps `torch.compile`, and copies its arguments."""
        return self

    def close(self) -> None:
        """Let go of the model and the copy of its weights: Dynamo keeps every backend it meets."""
        del self.model, self.snapshot
        for graph in self._graphs:
            graph.forget_model()

    def __call__(self, gm: GraphModule, examples: Sequence[Any], **_: Any) -> Callable[..., Any]:
        scopes = scopes_of_frame()
        # Each layer gets a graph of its own, so that none is blamed for another.
        given_layers.keep_apart(given_layers.parameters(gm, scopes), id)
        traced = Traced(gm, scopes, current.region())
        self._graphs.append(traced)
        self._read.update(id(x) for x in examples if isinstance(x, nn.Parameter))
        for node, example in zip(gm.graph.find_nodes(op="placeholder"), examples, strict=True):
            source = fx_graphs.dynamo_source(node)
            if isinstance(example, nn.Parameter) or source.startswith("G[") or "_buffers" in source:
                self.snapshot.add(example, depth=0)

        def run(*inputs: Any) -> Any:
            runner = getattr(self._current, "runner", None)
            return runner(traced, inputs) if runner else traced.original(*inputs)

        return leftovers.unwatched(run)

    def gave_up(self, give_up: GiveUp) -> None:
        self.give_ups.append(give_up._replace(is_covered=current.running is not None))

    def warn_of_unchecked(self) -> None:
        """`torch.compile` leaves such code in float32 too, but `enable` does not."""
        modules = (part for part in parts_of(self.model) if isinstance(part, nn.Module))
        layers = filter(is_product_layer, modules)
        skipped = next((x for x in self.give_ups if not x.is_covered), None)
        if skipped and any(self._read.isdisjoint(map(id, x.parameters())) for x in layers):
            warn(
                f"Dynamo gave up on {skipped.function} ({skipped.source}), and layers that reached "
                "no graph are not checked. If you will use fxcast.enable, which runs them in half, "
                "call it first."
            )

    def _run_product(self, product: Product, operands: Sequence[Any]) -> Any:
        key = product.place, product.call, tuple(getattr(x, "shape", None) for x in operands)
        if key not in self._products:
            graph = product.graph()
            self._products[key] = Traced(graph, product.scopes(), product.call.region, False)
            self._graphs.append(self._products[key])
        return self._current.runner(self._products[key], operands)

    @contextlib.contextmanager
    def running(self, call: Call, runner: Runner, sees_all: bool = False) -> Iterator[Any]:
        """Call the model and give its output. Every change is undone when the block ends.

        `runner` gets the uncompiled products of an enabled model, and with `sees_all`, of any.
        """
        check_arguments(self.model, call)
        arguments = Snapshot()
        arguments.add(call, _ARGUMENT_DEPTH)
        self._current.runner = runner
        try:
            compiled = self.model
            if not session_of(compiled):
                compiled = torch.compile(backends.compilable(compiled), backend=self)
            with leftovers.watched_by(self._run_product, everywhere=sees_all):
                output = compiled(*call.args, **call.kwargs)
            yield output
        finally:
            self._current.runner = None
            arguments.restore()
            self.snapshot.restore()


def running_module_name() -> str:
    """The name of the innermost module whose call is running, in the model that was compiled."""
    from fxcast.torch_internals.frames import running_modules

    running = current.running
    root, called = (running.session.model, running.module) if running else running_modules()
    named = root.named_modules() if root is not None else ()
    return next((name for name, module in named if module is called), "")


def check_arguments(model: Callable[..., Any], call: Call) -> None:
    if isinstance(model, nn.Module) and nn_modules.has_hooks(model):
        return
    function = model.forward if isinstance(model, nn.Module) else model
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return
    try:
        inspect.signature(function, follow_wrapped=False).bind(*call.args, **call.kwargs)
    except TypeError as error:
        raise TypeError(
            f"the model cannot be called with {len(call.args)} positional arguments and the "
            f"keywords {list(call.kwargs)}: {error}. A tuple is passed as *args and a dict as "
            "**kwargs, so leave out what the model does not take, such as labels. If it takes the "
            "whole batch as one argument, pass (batch,)"
        ) from None


@contextlib.contextmanager
def tracing(model: Callable[..., Any], keeps_weights: bool = True) -> Iterator[Tracer]:
    from fxcast.torch_internals.isolation import isolated

    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a module or a function, got {model!r:.60}")
    for part in parts_of(model):
        if isinstance(part, GraphModule):
            record_of(part)
    tracer = Tracer(_unwrapped(model), keeps_weights)
    try:
        # A function may get a graph for each layer that it is given, at each of a few sizes.
        with isolated(tracer, spare_graphs=4 * len(parts_of(model))):
            yield tracer
    finally:
        tracer.close()
