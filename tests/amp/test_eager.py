"""fxcast.amp in eager code. test_graphs.py has it in compiled and traced code."""

import collections
import copy
import inspect
import pickle
import subprocess
import sys
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

from fxcast import amp
from fxcast.runtime import cache
from tests.amp.helpers import FLOAT, HALF


def ones(*dtypes):
    return [torch.ones(2, 2, dtype=dtype) for dtype in dtypes]


def dtypes(*tensors):
    """Each argument's dtype."""
    return [tensor.dtype for tensor in tensors]


@amp.half_function
def product(input, weight):
    return input @ weight


@torch.library.custom_op("amp_eager_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


def test_the_namespace_holds_only_the_public_names():
    assert sorted(name for name in vars(amp) if not name.startswith("_")) == amp.__all__


def test_a_decorated_function_keeps_its_name_signature_and_pickles():
    wrapped = amp.float_function(dtypes)
    assert (wrapped.__name__, wrapped.__doc__) == ("dtypes", dtypes.__doc__)
    assert inspect.signature(wrapped) == inspect.signature(dtypes)
    assert pickle.loads(pickle.dumps(product)) is product


def test_rules_act_only_between_init_and_reset():
    assert product(*ones(FLOAT, FLOAT)).dtype == FLOAT
    handle = amp.init()
    assert handle.is_active() and product(*ones(FLOAT, FLOAT)).dtype == HALF
    amp.reset()
    assert not handle.is_active() and product(*ones(FLOAT, FLOAT)).dtype == FLOAT


@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize(
    ("rule", "given", "expected"),
    [
        ("half", [FLOAT, HALF], [HALF, HALF]),
        ("float", [torch.bfloat16, HALF], [FLOAT, FLOAT]),
        ("promote", [FLOAT, HALF], [FLOAT, FLOAT]),
        ("promote", [torch.bfloat16, HALF], [FLOAT, FLOAT]),
        ("promote", [HALF, HALF], [HALF, HALF]),
    ],
)
def test_a_rule_casts_floating_arguments_and_no_others(rule, given, expected, registered):
    library = types.SimpleNamespace(dtypes=dtypes)
    if registered:
        getattr(amp, f"register_{rule}_function")(library, "dtypes")
    else:
        library.dtypes = getattr(amp, f"{rule}_function")(dtypes)
    amp.init()
    others = [torch.float64, torch.complex64, torch.int64, torch.bool]
    assert library.dtypes(*ones(*given, *others)) == expected + others


def test_nested_arguments_are_cast_in_containers_of_the_same_type():
    pair = collections.namedtuple("pair", "tensor label")
    (x,) = ones(FLOAT)
    given = collections.OrderedDict(first=[(x,), pair(x, "a")])
    amp.init()
    got = amp.half_function(lambda *, state: state)(state=given)
    assert type(got) is type(given) and given["first"][0][0] is x
    assert got["first"][0][0].dtype == HALF and got["first"][1].tensor is got["first"][0][0]


def test_a_container_with_nothing_to_cast_is_the_callers_own():
    amp.init()
    amp.half_function(lambda x, log: log.append(x.dtype))(*ones(FLOAT), log := [])
    assert log == [HALF]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [torch.clone, nn.Parameter])
def test_a_write_to_a_cast_argument_reaches_the_original(wrap, mode):
    target, double = wrap(torch.ones(3)), amp.half_function(lambda x: x.mul_(2))
    amp.init()
    with mode():
        double(target)
        double(target)
    assert target.dtype == FLOAT and target.tolist() == [4, 4, 4]


def test_a_weight_is_cast_once_and_its_gradient_summed_in_float32():
    weight, input = nn.Parameter(torch.ones(1, 1)), torch.ones(1, 1, requires_grad=True)
    amp.init()
    torch.cat([product(input, weight) for _ in range(3000)]).float().sum().backward()
    assert weight.grad.item() == 3000
    assert cache.statistics()[:2] == (2999, 1)


def test_caching_can_be_turned_off():
    amp.init(enable_caching=False)
    assert product(*ones(FLOAT), nn.Parameter(torch.ones(2, 2))).dtype == HALF
    assert cache.statistics() == (0, 0, 0, 0)


def test_torch_func_differentiates_through_a_rule():
    weight = nn.Parameter(torch.full((2, 2), 3.0))
    amp.init()
    gradient = torch.func.grad(lambda x: product(x, weight).float().sum())(*ones(FLOAT))
    assert torch.equal(gradient, torch.full((2, 2), 6.0))


def test_verbose_prints_each_cast(capsys):
    amp.init(verbose=True)
    product(torch.ones(3, 2), *ones(HALF))
    assert capsys.readouterr().out == "product: torch.float32 -> torch.float16, shape (3, 2)\n"


def test_disable_casts_holds_for_its_block_and_its_thread_only():
    seen = []

    def note():
        seen.append(product(*ones(FLOAT, FLOAT)).dtype)

    amp.init()
    with pytest.raises(KeyError), amp.disable_casts():
        amp.half_function(note)()
        thread = threading.Thread(target=note)
        thread.start()
        thread.join()
        raise KeyError
    note()
    amp.disable_casts()(note)()
    assert seen == [FLOAT, HALF, HALF, FLOAT]


def test_torch_is_patched_only_after_init():
    linear = F.linear
    amp.register_half_function(F, "linear")
    assert F.linear is linear
    amp.init()
    amp.register_float_function(torch.Tensor, "exp")
    hidden = nn.Linear(2, 2)(*ones(FLOAT))
    assert (hidden.dtype, hidden.exp().dtype) == (HALF, FLOAT)


def test_the_last_registration_wins():
    library = types.SimpleNamespace(dtypes=dtypes)
    amp.init()
    amp.register_half_function(library, "dtypes")
    amp.register_float_function(library, "dtypes")
    assert library.dtypes(*ones(FLOAT, HALF)) == [FLOAT, FLOAT]


def test_static_class_and_plain_methods_keep_their_binding():
    class Kernels:
        static = staticmethod(dtypes)
        bound = classmethod(lambda cls, x: [x.dtype])

        def plain(self, x):
            return [x.dtype]

    amp.init()
    for name in ("static", "bound", "plain"):
        amp.register_half_function(Kernels, name)
        assert getattr(Kernels(), name)(*ones(FLOAT)) == [HALF]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.BatchNorm1d(2)

    def forward(self, x):
        return x


@pytest.mark.parametrize(("cast_args", "expected"), [(False, HALF), (True, FLOAT)])
def test_a_float_module_has_its_arguments_cast_only_on_request(cast_args, expected):
    amp.register_float_module(Norm, cast_args=cast_args)
    amp.init()
    assert Norm()(*ones(HALF)).dtype == expected


def test_half_passes_over_float_modules_after_init():
    def halved(convert=nn.Module.half):
        model = convert(nn.Sequential(nn.Linear(2, 2), Norm()))
        return dtypes(model[0].weight, model[1].inner.weight, model[1].inner.running_var)

    amp.register_float_module(Norm)
    assert halved() == [HALF] * 3
    amp.init()
    assert halved() == halved(lambda model: model.to("meta", HALF)) == [HALF, FLOAT, FLOAT]
    assert halved(nn.Module.double) == [torch.float64] * 3


def test_bad_registrations_name_the_cause():
    with pytest.raises(ValueError, match=r"'sofmax'.*Did you mean 'softmax'"):
        amp.register_half_function(F, "sofmax")
    with pytest.raises(ValueError, match="'pi' is not a function"):
        amp.register_float_function(torch, "pi")
    for wrong in (int, nn.ReLU()):
        with pytest.raises(ValueError, match=r"subclass of torch\.nn\.Module"):
            amp.register_float_module(wrong)
    with pytest.raises(TypeError, match="takes a function"):
        amp.half_function("mm")


def test_reset_leaves_no_trace():
    library = types.SimpleNamespace(dtypes=dtypes)
    ops = torch.ops.amp_eager_test
    assert ops.twice.default(*ones(FLOAT)).dtype == FLOAT
    owners = (torch, F, torch.Tensor, nn.Module, nn.LayerNorm, Norm, library, ops)

    def snapshot():
        attributes = [{name: id(x) for name, x in vars(owner).items()} for owner in owners]
        return attributes, dict(_global_optimizer_post_hooks), cache.statistics()

    def use():
        amp.register_half_function(F, "linear")
        amp.register_half_function(ops, "twice")
        amp.register_float_function(library, "dtypes")
        amp.register_float_module(nn.LayerNorm)
        amp.init()
        amp.init(verbose=False)
        amp.register_promote_function(torch.Tensor, "__add__")
        amp.register_float_function(torch, "softmax")
        amp.register_half_function(torch, "softmax")
        amp.register_float_module(Norm, cast_args=True)
        layer = nn.Linear(2, 2)
        assert layer(*ones(FLOAT)).dtype == ops.twice(*ones(FLOAT)).dtype == HALF
        assert ops.twice.default(*ones(FLOAT)).dtype == FLOAT
        return layer

    before = snapshot()
    layer = use()
    assert snapshot() != before
    amp.reset()
    assert snapshot() == before
    assert layer(*ones(FLOAT)).dtype == FLOAT


def test_importing_hooks_no_optimizer_and_decorating_loads_no_compiler():
    script = """
import sys
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
from fxcast import amp
from fxcast.runtime import cache
amp.half_function(lambda x: x)(1)
assert not hooks and "triton" not in sys.modules and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("caching", [False, True])
def test_untracked_write_reaches_a_parameter_and_rounds_nothing_else(caching):
    @amp.half_function
    def clipped_sum(weight):
        with torch.no_grad():
            weight.clamp_(max=1)
        return weight.sum()

    amp.init(enable_caching=caching)
    weight = nn.Parameter(torch.tensor([0.1, 3.0]))
    clipped_sum(weight).backward()
    assert torch.equal(weight, torch.tensor([0.1, 1.0]))
    assert weight.grad.tolist() == [1, 1]


def test_writes_to_containers_and_single_elements_reach_the_caller():
    @amp.half_function
    def step(x, past, state):
        past.append(x)
        state["count"] = 1
        x[2] = 5

    amp.init()
    x, first = torch.tensor([1e6, 1.0001, 0]), torch.ones(2)
    past, state = [first], {"hidden": first}
    step(x, past, state)
    assert past[0] is first and past[1] is x and state["hidden"] is first and state["count"] == 1
    assert torch.equal(x, torch.tensor([1e6, 1.0001, 5]))


def test_running_statistics_follow_a_half_batch_norm():
    amp.register_half_function(F, "batch_norm")
    amp.init()
    norm = nn.BatchNorm1d(2, momentum=0.5)
    norm(torch.full((4, 2), 6.0))
    assert norm.running_mean.tolist() == [3, 3]


def test_write_to_a_returned_copy_does_not_reach_later_calls():
    amp.init()
    weight, as_half = nn.Parameter(torch.ones(2)), amp.half_function(lambda x: x)
    with torch.no_grad():
        as_half(weight).mul_(2)
        assert as_half(weight).tolist() == [1, 1]


@pytest.mark.parametrize("module", [nn.Linear, nn.Linear(2, 2)])
def test_decorating_a_module_names_the_way_out(module):
    with pytest.raises(TypeError, match="register_float_module"):
        amp.float_function(module)


def test_copy_of_a_module_with_a_registered_forward_uses_its_own_weights():
    amp.register_float_function(layer := nn.Linear(2, 2, bias=False), "forward")
    twin = copy.deepcopy(layer)
    nn.init.zeros_(twin.weight)
    assert not twin(torch.ones(2)).any()
