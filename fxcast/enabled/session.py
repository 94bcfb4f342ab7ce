"""One call of `enable`: it compiles the methods of a model, and runs them under the mode."""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxcast.analysis.methods import body_of
from fxcast.analysis.scopes import Scopes
from fxcast.analysis.selectors import rules_of
from fxcast.enabled import leftovers, mixed_dtypes
from fxcast.enabled.products import Call, Product
from fxcast.enabled.state import Running, current
from fxcast.errors import warn
from fxcast.policy import FIELDS, Policy, auto, rules
from fxcast.policy.options import Options, of_compiler
from fxcast.reporting.records import GiveUp, give_ups
from fxcast.torch_internals import (
    backends,
    checkpoints,
    dispatcher,
    fx_graphs,
    modes,
    patches,
    regions,
)

Function = Callable[..., Any]

# A server meets many kinds of request: batched or not, masked or not, with a cache or without.
_RECOMPILE_FACTOR = 8
_tokens = itertools.count()


@dataclasses.dataclass(frozen=True)
class _Backend:
    """Holds no model, since Dynamo keeps every backend. Unequal ones share no graph."""

    key: str
    compiler_fn: Function
    """fxcast's own backend, by which the capture hooks know this one."""

    def __call__(self, gm: GraphModule, examples: Sequence[Any], **_: Any) -> Function:
        from fxcast import backend

        assert current.running is not None
        chosen = current.running.session.options
        compiled = backend.compile_graph(gm, examples, chosen, scopes_of_frame(), current.region())
        return leftovers.unwatched(compiled)

    def gave_up(self, give_up: GiveUp) -> None:
        """It needs no warning, because the frame's products still run in half."""
        give_ups[give_up._replace(is_covered=True)] = None


def scopes_of_frame() -> Scopes:
    """For the frame that Dynamo is compiling."""
    from fxcast.torch_internals import frames

    if (running := current.running) is None:
        return Scopes(*frames.running_modules())
    own = frames.frame_module()
    return Scopes(running.session.model, running.module if own is None else own, is_exact=True)


@regions.at_trace_time
def inlines(token: str, is_driver: bool) -> bool:
    """Whether Dynamo may trace into an entry. A driver, such as `generate`, would be unrolled."""
    running = current.running
    if running is None or running.session.token != token or not regions.compiling_for_fxcast():
        return torch.compiler.is_exporting()
    return running.method == "forward" or not is_driver


def _is_worth_compiling(module: nn.Module, name: str, function: Function) -> bool:
    body = body_of(function)
    if name != "forward":
        children = {child for child, _ in module.named_children()}
        return not body.has_loop and (body.has_product or not children.isdisjoint(body.attributes))
    # A lone activation or dropout has nothing to fuse with.
    is_bare = next(itertools.chain(module.parameters(), module.children()), None) is None
    return not (is_bare and type(module).__module__.startswith("torch.nn."))


class Session:
    def __init__(self, model: nn.Module, options: Options, members: Container[nn.Module]) -> None:
        from fxcast import backend

        self.model, self.options, self.token = model, options, f"session {next(_tokens)}"
        self.modules = {part: name for name, part in model.named_modules() if part in members}
        self.products = weakref.WeakKeyDictionary[nn.Module, dict[Call, Product]]()
        self.entry_codes: set[int] = set()
        """The `id` of each code object that is compiled for an entry."""
        self._backend = backend.fxcast
        self._outer_compilers = weakref.WeakSet[object]()
        self._compiled: dict[tuple[nn.Module, Function], tuple[object, Function | None]] = {}
        patches.install(*_PATCHES, leftovers.PATCH, mixed_dtypes.PATCH)
        backend.hear_of_resets()

    def _compile(self, module: nn.Module, name: str, function: Function) -> Function | None:
        if not _is_worth_compiling(module, name, function):
            return None
        # After a graph break, modules of one class meet in frames that they share.
        place = self.modules[module] if rules_of(self.options.policy) else ""
        backend = _Backend(f"{self.token} {place}", self._backend)
        frame = regions.with_own_frame(function, f"{name}_{next(_tokens)}")
        self.entry_codes.add(id(frame.__code__))
        return torch.compile(frame, backend=backend, options=self.options._asdict())

    def _meet_compiler(self, callback: object) -> None:
        self._outer_compilers.add(callback)
        if (given := of_compiler(callback)) is None:
            return
        harmless = Policy(), Policy(auto.AUTO), self.options.policy
        if lost := [
            field
            for field in FIELDS
            if all(getattr(given.policy, field) != getattr(x, field) for x in harmless)
        ]:
            warn(
                "An enabled model compiles itself, so what torch.compile was given as "
                f"{' and '.join(lost)} does not reach it. If it should, give that to "
                "fxcast.enable, or call fxcast.disable(model) first."
            )

    @regions.untraced
    def enter(
        self,
        module: nn.Module,
        name: str,
        function: Function,
        callback: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call a method. `callback` is Dynamo's, as the caller had it."""
        if module not in self.modules or fx_graphs.is_tracing_without_dynamo():
            return function(module, *args, **kwargs)
        if (outer := current.running) is None:
            depth, may_compile = modes.autocast_depth(), True
            if callback and callback not in self._outer_compilers:
                self._meet_compiler(callback)
        else:
            is_disabled = outer.expects_dynamo and callback is None
            depth = outer.autocast_depth
            may_compile = outer.may_compile and not is_disabled and not outer.disables_autocast()
        compiled = None
        if may_compile and not dispatcher.in_function_transform():
            if name == "forward" or any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
                # A notebook's autoreload gives a function new code.
                key, code = (module, function), getattr(function, "__code__", None)
                if (known := self._compiled.get(key)) is None or known[0] is not code:
                    known = self._compiled[key] = code, self._compile(module, name, function)
                compiled = known[1]
        running = Running(self, module, name, depth, may_compile, compiled is not None)
        result = leftovers.call_in(running, compiled or function, (module, *args), kwargs)
        if type(result) is GeneratorType:
            running.expects_dynamo = False
            return leftovers.resumed_in(running, result)
        return result


@contextlib.contextmanager
def _carry(function: Function) -> Iterator[Function]:
    """A checkpoint turns Dynamo off, but the modules inside it can still be compiled."""
    if (running := current.running) is None or current.is_planned():
        yield function
        return
    rule, disables_autocast = rules.ambient.rule, running.disables_autocast()

    def carried(*args: Any, **kwargs: Any) -> Any:
        depth = modes.autocast_depth() - disables_autocast
        again = dataclasses.replace(running, autocast_depth=depth, expects_dynamo=False)
        outer_rule, rules.ambient.rule = rules.ambient.rule, rule
        try:
            return leftovers.call_in(again, function, args, kwargs)
        finally:
            rules.ambient.rule = outer_rule

    expected, running.expects_dynamo = running.expects_dynamo, False
    try:
        yield carried
    finally:
        running.expects_dynamo = expected


_PATCHES = (
    *checkpoints.carrying(_carry),
    backends.following_eager_code(_Backend, _RECOMPILE_FACTOR),
)
