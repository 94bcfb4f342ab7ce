"""fxcast.amp under torch.compile, symbolic_trace and export."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxcast
from fxcast import amp
from tests.amp.helpers import FLOAT, HALF, X, compiled


def traced(function):
    return fxcast.transform(torch.fx.symbolic_trace(function))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function):
    return fxcast.transform(torch.export.export(Calls(function), (X,)).module())


def whole_graph(function):
    return compiled(function, fullgraph=True)


each_capture = pytest.mark.parametrize("capture", [whole_graph, traced, exported])


def precisions(results):
    assert all(result.dtype == FLOAT for result in results)
    return [HALF if result.isinf().all() else FLOAT for result in results]


def square(x):
    return x @ x


def squares_around_a_break(x):
    first = x @ x
    torch._dynamo.graph_break()
    return first, x @ x


@each_capture
@pytest.mark.parametrize("initialized", [False, True])
def test_a_float_function_is_float32_inside_and_nowhere_else(capture, initialized):
    exact = amp.float_function(square)
    if initialized:
        amp.init()
    assert precisions(capture(lambda x: (x @ x, exact(x), x @ x))(X)) == [HALF, FLOAT, HALF]


@each_capture
def test_the_innermost_rule_wins(capture):
    rounded = amp.half_function(square)
    outer = amp.float_function(lambda x: (x @ x, rounded(x)))
    assert precisions(capture(lambda x: outer(x))(X)) == [FLOAT, HALF]


@each_capture
def test_disable_casts_wins_over_the_rules_inside_it(capture):
    rounded = amp.half_function(square)

    def program(x):
        with amp.disable_casts():
            inside = x @ x, rounded(x)
        return *inside, x @ x

    assert precisions(capture(program)(X)) == [FLOAT, FLOAT, HALF]


@each_capture
def test_a_promote_function_is_half_only_among_half_values(capture):
    promoted = amp.promote_function(torch.mm)

    def program(x):
        half = (x / 20) @ (x / 20)
        return promoted(half, x), promoted(half, half) @ (x / 2e4)

    assert precisions(capture(program)(X)) == [FLOAT, HALF]


@each_capture
@pytest.mark.parametrize("initialized", [False, True])
def test_registered_ops_methods_and_functions_follow_their_rule(capture, initialized):
    library = types.SimpleNamespace(square=lambda x: F.linear(x, x))
    amp.register_float_function(torch, "mm")
    amp.register_float_function(torch.Tensor, "__matmul__")
    amp.register_float_function(library, "square")
    if initialized:
        amp.init()
    program = capture(lambda x: (torch.mm(x, x), x @ x, library.square(x), F.linear(x, x)))
    assert precisions(program(X)) == [FLOAT, FLOAT, FLOAT, HALF]


@each_capture
def test_a_rule_for_an_op_holds_inside_torchs_own_layers(capture):
    model = nn.Sequential(nn.Linear(4, 4))
    nn.init.constant_(model[0].weight, 200)
    amp.register_float_function(F, "linear")
    assert precisions([capture(model)(X)]) == [FLOAT]


def test_an_op_registered_as_half_keeps_a_compiled_result_float32_after_init():
    layer = nn.Linear(4, 4)
    expected = compiled(layer)(X)
    amp.register_half_function(F, "linear")
    amp.init()
    for compiler in ("eager", "aot_eager"):
        torch.testing.assert_close(compiled(layer, compiler)(X), expected, rtol=0, atol=0)


@pytest.mark.parametrize("initialized", [False, True])
def test_a_rule_crosses_graph_breaks_and_does_not_leak_to_other_callers(initialized):
    exact = amp.float_function(lambda x: squares_around_a_break(x))
    rounded = amp.half_function(lambda x: squares_around_a_break(x))
    if initialized:
        amp.init()
    program = compiled(lambda x: (*exact(x), *squares_around_a_break(x), *exact(x), *rounded(x)))
    for _ in range(2):
        assert precisions(program(X)) == [FLOAT, FLOAT, HALF, HALF] * 2


def test_a_graph_break_under_disable_casts_leaves_the_rest_compiled():
    def program(x):
        before = x @ x
        with amp.disable_casts():
            inside = x @ x, *squares_around_a_break(x), x @ x
        return before, *inside, x @ x

    assert precisions(compiled(program)(X)) == [HALF, FLOAT, FLOAT, FLOAT, FLOAT, HALF]


def test_a_rule_can_be_inside_or_outside_torch_compile():
    inner = whole_graph(square)
    results = [
        amp.float_function(inner)(X),
        inner(X),
        whole_graph(amp.float_function(square))(X),
        whole_graph(amp.half_function(torch.mm))(X, X),
    ]
    assert precisions(results) == [FLOAT, HALF, FLOAT, HALF]


def test_a_rule_reaches_into_a_checkpoint():
    exact = amp.float_function(lambda x: checkpoint(square, x, use_reentrant=False))
    assert precisions([whole_graph(exact)(X), whole_graph(lambda x: exact(x))(X)]) == [FLOAT] * 2


class Square(nn.Module):
    def forward(self, x):
        return x @ x


@each_capture
def test_a_float_module_covers_subclasses_and_torchs_own_layers(capture):
    amp.register_float_module(Square)
    amp.register_float_module(nn.Linear)

    class Later(Square):
        def forward(self, x):
            return torch.mm(x, x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.square, self.later, self.linear = Square(), Later(), nn.Linear(4, 4)
            nn.init.constant_(self.linear.weight, 200)

        def forward(self, x):
            return self.square(x), self.square.forward(x), self.later(x), self.linear(x), x @ x

    assert precisions(capture(Model())(X)) == [FLOAT] * 4 + [HALF]


@pytest.mark.parametrize("capture", [whole_graph, traced])
def test_a_float_module_may_be_the_root(capture):
    amp.register_float_module(Square)
    assert precisions([capture(Square())(X)]) == [FLOAT]


def test_a_float_module_covers_what_it_calls_after_a_graph_break():
    class Breaks(nn.Module):
        def forward(self, x):
            return squares_around_a_break(x)

    amp.register_float_module(Breaks)
    module = Breaks()
    program = compiled(lambda x: (*module(x), *squares_around_a_break(x)))
    assert precisions(program(X)) == [FLOAT, FLOAT, HALF, HALF]


@pytest.mark.parametrize("kind", ["op", "function", "module"])
def test_a_rule_added_or_removed_after_compiling_takes_effect(kind):
    library, module = (
        types.SimpleNamespace(call=lambda m, x: torch.mm(m(x.sign()), x * 50)),
        Square(),
    )
    program = compiled(lambda x: library.call(module, x))
    if kind == "module":
        program = compiled(module)
    results = [program(X)]
    {
        "op": lambda: amp.register_float_function(torch, "mm"),
        "function": lambda: amp.register_float_function(library, "call"),
        "module": lambda: amp.register_float_module(Square),
    }[kind]()
    results.append(program(X))
    amp.reset()
    assert precisions([*results, program(X)]) == [HALF, FLOAT, HALF]


def test_transform_leaves_no_marks_on_its_argument():
    gm = torch.fx.symbolic_trace(lambda x: torch.mm(x, x))
    amp.register_float_function(torch, "mm")
    exact = fxcast.transform(gm)
    amp.reset()
    assert precisions([exact(X), fxcast.transform(gm)(X)]) == [FLOAT, HALF]


def test_transform_leaves_no_marks_in_the_subgraphs_of_its_argument():
    class Branches(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: torch.mm(x, x), torch.neg, (x,))

    gm = torch.export.export(Branches(), (X,)).module()
    amp.register_float_function(torch, "mm")
    exact = fxcast.transform(gm)
    amp.reset()
    assert precisions([exact(X), fxcast.transform(gm)(X)]) == [FLOAT, HALF]


@pytest.mark.parametrize("initialized", [False, True])
def test_other_backends_compute_what_eager_code_does(initialized):
    rounded, broken = amp.half_function(square), amp.half_function(squares_around_a_break)

    def whole(x):
        with amp.disable_casts():
            exact = rounded(x)
        return rounded(x), exact

    if initialized:
        amp.init()
    for function, fullgraph in ((whole, True), (lambda x: broken(x + 0), False)):
        results = torch.compile(function, backend="aot_eager", fullgraph=fullgraph)(X)
        torch.testing.assert_close(results, function(X))


@pytest.mark.parametrize("name", ["forward", "square"])
def test_rule_on_a_method_takes_effect_after_compiling(name):
    class Inner(nn.Module):
        def square(self, x):
            return x @ x

        def forward(self, x):
            return self.square(x)

    model = compiled(nn.Sequential(Inner()))
    before = model(X)
    amp.register_float_function(Inner, name)
    assert precisions([before, model(X)]) == [HALF, FLOAT]


def test_rule_on_a_layers_forward_holds_in_a_symbolic_trace():
    model = nn.Sequential(nn.Linear(4, 4))
    amp.register_float_function(nn.Linear, "forward")
    assert torch.equal(fxcast.transform(torch.fx.symbolic_trace(model))(X), model(X))


def test_a_function_can_be_decorated_inside_compiled_code():
    function = torch.compile(
        lambda x: amp.float_function(square)(x), backend="fxcast", options={"compiler": "eager"}
    )
    assert torch.equal(function(X), X @ X)


def test_float_rule_widens_half_arguments_as_in_eager_code():
    amp.init()
    exact = amp.float_function(square)
    assert torch.equal(compiled(lambda x: exact(x))(X.half()), X @ X)


@pytest.mark.parametrize("initialized", [False, True])
def test_rules_outlast_the_start_of_a_process_group(initialized):
    def program(x):
        with amp.disable_casts():
            exact = F.linear(x, x)
        return exact, torch.mm(x, x), x @ x, F.linear(x, x)

    amp.register_float_function(torch, "mm")
    amp.register_float_function(torch.Tensor, "__matmul__")
    if initialized:
        amp.init()
    whole_graph(program)(X)
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    torch.distributed.destroy_process_group()
    torch.compiler.reset()
    assert precisions(whole_graph(program)(X)) == [FLOAT, FLOAT, FLOAT, HALF]
    amp.reset()
    torch.compiler.reset()
    assert precisions(whole_graph(program)(X)) == [FLOAT, HALF, HALF, HALF]
