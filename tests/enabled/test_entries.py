"""`enable` covers every way into a model, and changes nothing else about it."""

import copy
import gc
import inspect
import io
import itertools
import pickle
import threading
import weakref

import pytest
import torch
from torch import nn

import fxcast
from fxcast.errors import FxcastWarning
from tests.enabled.helpers import enabled, in_float32, is_all_half
from tests.marks import needs_torchscript
from tests.programs import error, net, rows


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
        self.decoder, self.codes = nn.Linear(16, 16), nn.Parameter(torch.randn(16, 16) / 4)
        self.alias = self.encode

    def forward(self, x, scale=1.0):
        return self.decoder(self.encode(x)) * scale

    def encode(self, x):
        return self.encoder(x) @ self.codes

    def generate(self, x, steps=40):
        for _ in range(steps):
            x = self(x).tanh() @ self.codes.t()
        return x

    def continue_from(self, x):
        return self.decoder(self.generate(x))

    def stream(self, x):
        while True:
            x = self(x) @ self.codes
            yield x

    def merged(self):
        return self.decoder.weight @ self.codes


WAYS_IN = {
    "call": lambda model, x: model(x),
    "forward": lambda model, x: model.forward(x=x),
    "method": lambda model, x: model.encode(x),
    "generate": lambda model, x: model.generate(x, 3),
    "method that generates": lambda model, x: model.continue_from(x),
    "generator": lambda model, x: next(itertools.islice(model.stream(x), 1, None)),
    "alias": lambda model, x: model.alias(x),
    "submodule": lambda model, x: model.encoder(x),
    "leaf": lambda model, x: model.encoder[0].forward(x),
    "inside another backend": lambda model, x: torch.compile(lambda: model(x), backend="eager")(),
    "under another backend": lambda model, x: torch.compile(model, backend="eager")(x),
    "vmap": lambda model, x: torch.vmap(model)(x),
}


@pytest.mark.parametrize("way", WAYS_IN.values(), ids=WAYS_IN)
def test_each_way_in_runs_in_half_until_disable(way):
    model, x = Coder(), rows()
    expected, attributes = way(model, x), [set(vars(module)) for module in model.modules()]
    torch.compiler.reset()
    assert enabled(model) is model
    assert way(model, x).dtype == torch.float32 and error(way(model, x), expected) < 1e-2
    assert is_all_half(model, lambda: way(model, x))
    assert fxcast.disable(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(way(model, x), way(copy.deepcopy(model), x))
    assert not is_all_half(model, lambda: way(model, x))


@pytest.mark.parametrize("way", ["call", "method", "submodule", "leaf"])
def test_what_can_be_compiled_is_one_graph(way):
    WAYS_IN[way](enabled(Coder()), rows())
    report = fxcast.report()
    assert report.graphs == 1 and not any("not compiled" in row.reason for row in report.rows)


@pytest.mark.parametrize("way", ["generate", "continue_from"])
def test_a_loop_that_drives_the_model_is_not_unrolled(way):
    getattr(enabled(Coder()), way)(rows())
    assert 4 <= sum(row.flops > 0 for row in fxcast.report().rows) <= 10


def test_with_inductor_and_training():
    model, x = Coder(), rows()
    expected = torch.autograd.grad(model(x).square().sum() * 1e-12, model.codes)[0]
    fxcast.enable(model)
    assert (
        error(torch.autograd.grad(model(x).square().sum() * 1e-12, model.codes)[0], expected) < 1e-2
    )
    assert fxcast.report().half_flops_share == 1


def test_a_second_call_replaces_the_options(tmp_path):
    model, x = enabled(Coder(), float_modules="decoder"), rows()
    assert in_float32(model, lambda: model(x)) == {"decoder.weight"}
    fxcast.Policy(float_modules="encoder").save(path := tmp_path / "policy.json")
    enabled(model, policy=path)
    assert in_float32(model, lambda: model(x)) == {"encoder.0.weight"}
    with pytest.raises(ValueError, match="Did you mean 'dtype'"):
        enabled(model, dtpe="bf16")
    assert in_float32(model, lambda: model(x)) == {"encoder.0.weight"}


def test_a_rule_tells_apart_modules_of_one_class_that_are_called_directly():
    def forward(self, x):
        torch._dynamo.graph_break()
        return self.fc(x)

    first = net(forward)
    model, x = enabled(nn.ModuleList([first, type(first)()]), float_modules="1"), rows()
    assert in_float32(model, lambda: [block(x) for block in model]) == {"1.fc.weight"}


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"fxcast" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _saved_and_loaded])
@pytest.mark.parametrize("build", [Coder, lambda: torch.fx.symbolic_trace(Coder())])
def test_a_copy_is_a_plain_model_with_its_own_weights(build, duplicate):
    model, x = build(), rows()
    expected, keys, cls = model(x), list(model.state_dict()), type(model)
    enabled(model)(x)
    assert list(model.state_dict()) == keys and type(model) is cls
    other = duplicate(model)
    nn.init.zeros_(model.decoder.weight)
    assert torch.equal(other(x), expected)


def test_a_class_with_its_own_deepcopy_does_not_lead_back_to_the_original():
    model, x = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)), rows()
    expected, other = model(x), copy.deepcopy(enabled(model))
    assert error(model(x), expected) > 0
    nn.init.zeros_(model.bias)
    assert torch.equal(other(x), expected)


def test_a_replica_for_data_parallel_uses_its_own_weights():
    with pytest.warns(FxcastWarning, match="DistributedDataParallel"):
        replica = enabled(nn.Linear(16, 16))._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(16, 16), None
    assert not replica(rows()).any()


def test_signatures_and_an_instances_own_forward_are_kept():
    model, x = Coder(), rows()
    own = model.decoder.forward = torch.compiler.disable(model.decoder.forward)
    signatures = [inspect.signature(method) for method in (model.forward, own)]
    enabled(model)
    assert [inspect.signature(x.forward) for x in (model, model.decoder)] == signatures
    assert is_all_half(model, lambda: model(x))
    assert fxcast.disable(model).decoder.forward is own


@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
)
def test_a_tracer_sees_the_plain_model(trace):
    model, x = net(lambda self, x: self.fc(x)), rows()
    expected = model(x)
    assert torch.equal(trace(enabled(model), x)(x), expected)


def test_it_does_not_keep_the_model_alive():
    model = enabled(Coder())
    model.generate(rows(), 2)
    weight = weakref.ref(model.codes)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("skip", [lambda function: function, torch.compiler.disable])
def test_another_model_that_it_calls_is_untouched(skip):
    other, x = Coder(), rows()
    call_other = skip(lambda x: other(x))
    model = enabled(net(lambda self, x: (self.fc(x), call_other(x))))
    assert torch.equal(model(x)[1], other(x)) and is_all_half(model, lambda: model(x))


def test_other_threads_and_later_code_are_untouched_after_an_exception():
    other, x, seen = Coder(), rows(), []
    expected = other(x)

    @torch.compiler.disable
    def interrupt(model):
        thread = threading.Thread(target=lambda: seen.append(x @ model.fc.weight))
        thread.start()
        thread.join()
        raise KeyError("stop")

    model = enabled(net(lambda self, x: (self.fc(x), interrupt(self))))
    with pytest.raises(KeyError, match="stop"):
        model(x)
    assert torch.equal(seen[0], x @ model.fc.weight) and torch.equal(other(x), expected)
    assert not torch._C._len_torch_function_stack()


def test_a_generator_keeps_the_mode_in_which_it_yields_to_itself():
    class Streaming(Coder):
        def devices(self):
            with torch.device("meta"):
                for _ in range(2):
                    yield torch.zeros(1).device.type
            yield torch.zeros(1).device.type

    stream = enabled(Streaming()).devices()
    found = [(device, torch._C._len_torch_function_stack()) for device in stream]
    assert found == [("meta", 0), ("meta", 0), ("cpu", 0)]
    assert not torch._C._len_torch_function_stack()


def test_the_consumer_of_a_generator_is_untouched():
    model, x = Coder(), rows()
    expected, stream = x @ model.codes, enabled(model).stream(x)
    next(stream)
    assert torch.equal(x @ model.codes, expected)
    stream.close()
    assert list(stream) == []


def test_a_hook_that_is_added_later_runs():
    model, x = enabled(Coder()), rows()
    model(x)
    with model.decoder.register_forward_hook(lambda module, args, output: output * 0):
        assert not model(x).any()
    assert model(x).any()


def test_a_method_that_was_kept_under_another_name_survives():
    model, x = Coder(), rows()
    expected = model(x)
    model.old_forward = enabled(model).forward
    assert torch.equal(copy.deepcopy(model).old_forward(x), expected)
    assert torch.equal(fxcast.disable(model).old_forward(x), expected)


def test_a_product_of_weights_alone_is_exact():
    model = Coder()
    expected = model.merged()
    assert torch.equal(enabled(model).merged(), expected)


def test_a_layer_that_is_added_later_is_covered():
    model, x = enabled(Coder()), rows()
    model(x)
    model.decoder = nn.Linear(16, 16)
    assert is_all_half(model, lambda: model(x))


def test_many_kinds_of_request_are_all_compiled():
    model, x = enabled(net(lambda self, x, kind: self.fc(x) * len(kind))), rows()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for length in range(1, 13):
            model(x, "a" * length)
    assert fxcast.report().graphs == 12 and torch._dynamo.config.recompile_limit == 8


def test_a_compiled_wrapper_and_a_default_device_do_no_harm():
    model, x = Coder(), rows()
    wrapper = enabled(torch.compile(model, backend="eager"))
    with torch.device("cpu"):
        assert is_all_half(model, lambda: wrapper(x))


@needs_torchscript
def test_scripting_names_the_way_out():
    with pytest.raises(RuntimeError, match=r"fxcast\.disable"):
        torch.jit.script(enabled(nn.Linear(2, 2)))


def test_bad_input_names_the_way_out():
    with pytest.raises(TypeError, match="For a function, use"):
        fxcast.enable(torch.relu)
    plain = nn.Linear(2, 2)
    assert pickle.dumps(fxcast.disable(plain)) == pickle.dumps(plain)


def test_a_method_that_autoreload_gives_new_code_is_compiled_again():
    model, x = enabled(net(lambda self, x: self.fc(x))), rows()
    before = model(x)
    type(model).forward.__code__ = (lambda self, x: -self.fc(x)).__code__
    assert torch.equal(model(x), -before)
