import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxcast.policy import lists, names

# Autocast's registrations do not say which list an op is on, so its other behaviour is probed.
AUTOCAST = {
    names.canonical(name.removeprefix("aten::").partition(".")[0])
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    if name.startswith("aten::")
    # Only CUDA builds have this op. It lies below `lstm` and its kin, where no graph sees it.
    if name != "aten::_cudnn_rnn"
}
DIFFERENCES = {
    "scatter_add": "autocast promotes; a sum in half stops growing, so it is float32",
    "binary_cross_entropy": "autocast raises; float32 operands make it safe",
    "mean": "autocast leaves it; like sum it is float32",
    "mul": "autocast leaves it; h * h overflows, and once fused float32 is free",
}

APEX_HALF = """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
    linear prelu addmm addmv addr matmul mm mv bmm addbmm baddbmm __matmul__"""
APEX_FLOAT = """interpolate softplus softmin log_softmax softmax layer_norm group_norm normalize
    cosine_similarity poisson_nll_loss cosine_embedding_loss cross_entropy hinge_embedding_loss
    kl_div l1_loss mse_loss margin_ranking_loss multilabel_margin_loss multilabel_soft_margin_loss
    multi_margin_loss nll_loss binary_cross_entropy_with_logits smooth_l1_loss soft_margin_loss
    triplet_margin_loss ctc_loss acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal
    rsqrt sinh tan pow cumprod cumsum dist mean norm prod std sum var renorm __ipow__ __pow__
    __rpow__ local_response_norm"""
APEX_PROMOTE = """addcdiv addcmul atan2 cross bilinear dot add div mul eq equal ge gt le lt ne cat
    stack __add__ __iadd__ __imul__ __isub__ __itruediv__ __mul__ __radd__ __rmul__ __rsub__
    __rtruediv__ __sub__ __truediv__"""


def canonical(text):
    return {names.canonical(name) for name in text.split()}


def test_every_op_of_cuda_autocast_is_listed():
    assert len(AUTOCAST) > 90
    assert not AUTOCAST - lists.LISTED


def test_every_op_of_apex_is_listed():
    assert canonical(APEX_HALF) <= lists.WHITELIST
    assert canonical(APEX_FLOAT) <= lists.BLACKLIST
    assert canonical(APEX_PROMOTE) <= lists.LISTED - lists.WHITELIST


def test_no_op_is_on_two_lists():
    every = (lists.WHITELIST, lists.BLACKLIST, lists.PROMOTE, lists.FOLLOW)
    assert sum(map(len, every)) == len(lists.LISTED)


class FirstDtype(Exception):
    pass


class StopAtFirstKernel(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:
            return func(*args)
        raise FirstDtype((kwargs or {}).get("dtype"))


def cast_by_autocast(op, dtype):
    """The dtype that CUDA autocast casts operands of `dtype` to, if it does."""
    defaults = {"int": 1, "float": 1.0, "bool": False, "number": 1, "str": "fro", "List[int]": [0]}
    with torch._subclasses.FakeTensorMode():
        tensor = torch.empty(2, 2, dtype=dtype, device="cuda")
        defaults |= {"Tensor": tensor, "List[Tensor]": [tensor], "List[Optional[Tensor]]": [None]}
        required = [x for x in op._schema.arguments if not x.has_default_value()]
        args = [defaults.get(str(argument.type)) for argument in required]
        torch.set_autocast_enabled("cuda", True)
        try:
            with StopAtFirstKernel():
                op(*args)
        except FirstDtype as stop:
            return stop.args[0]
        except (RuntimeError, IndexError):
            return None
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_lists_agree_with_cuda_autocast_but_for_named_differences():
    found = {}
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace == "aten":
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if cast_by_autocast(op, torch.float32) == torch.float16:
                found[names.canonical(name)] = lists.WHITELIST
            elif cast_by_autocast(op, torch.float16) == torch.float32:
                found[names.canonical(name)] = lists.BLACKLIST
    assert {"linear", "conv2d", "exp", "layer_norm", "mse_loss"} <= found.keys()
    assert [name for name, own in found.items() if name not in own] == []
    # The rest promote, or pass a float32 `dtype` on to a kernel, as softmax does.
    with_dtype = {"log_softmax", "norm", "softmax", "sum", "prod", "cumsum", "cumprod"}
    rest = AUTOCAST - found.keys() - with_dtype - lists.PROMOTE
    assert with_dtype <= lists.BLACKLIST
    assert rest <= DIFFERENCES.keys() <= lists.BLACKLIST


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("softmax", [torch.softmax, F.softmax, torch.special.softmax, torch.ops.aten._softmax]),
        ("matmul", [operator.matmul, "__rmatmul__", torch.linalg.matmul, torch.Tensor.matmul]),
        ("linear", [F.linear, torch.ops.aten.linear.default]),
        ("pow", [operator.pow, operator.ipow, "pow_", torch.ops.aten.pow.Tensor_Scalar]),
        ("cross_entropy", [F.cross_entropy, torch.ops.aten.cross_entropy_loss]),
        ("interpolate", [F.interpolate, torch.ops.aten.upsample_nearest2d.vec]),
        ("max_pool2d", [F.max_pool2d, torch.max_pool2d]),
    ],
)
def test_spellings_of_an_op_share_its_name(name, spellings):
    assert {names.canonical(names.spelling(spelling)) for spelling in spellings} == {name}


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (nn.Softmax, "softmax"),
        (nn.BatchNorm2d, "batch_norm"),
        (nn.ConvTranspose3d, "conv_transpose3d"),
        (nn.BCEWithLogitsLoss, "binary_cross_entropy_with_logits"),
        (nn.MSELoss, "mse_loss"),
        (nn.LSTMCell, "lstm_cell"),
        (nn.UpsamplingBilinear2d, "interpolate"),
    ],
)
def test_a_module_has_the_name_of_its_op(cls, name):
    assert names.of_module(cls) == name


def test_a_users_function_is_not_taken_for_the_op_of_that_name():
    def linear(x):
        return x

    assert names.canonical(names.spelling(linear)) not in lists.LISTED
