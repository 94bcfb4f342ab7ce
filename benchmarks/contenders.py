"""Ways to run a model. Each gives a function of its inputs, or raises one of `ABSENT`."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks import machine
from benchmarks.jax_peer import Jax
from benchmarks.onnx_peer import onnx_runtime
from benchmarks.openvino_peer import openvino
from benchmarks.workloads import FirstOutput

Forward = Callable[..., Any]

ABSENT = (ImportError, machine.Unsupported)


class Setup(NamedTuple):
    device: str
    dtype: torch.dtype | str
    compiler: str


Peer = Callable[[Any, Setup], Forward]


def fxcast(model: Any, setup: Setup, **fields: Any) -> Forward:
    options: dict[str, Any] = {"dtype": setup.dtype, "compiler": setup.compiler, **fields}
    return torch.compile(model, backend="fxcast", options=options)


def _eager(model: Any, setup: Setup) -> Forward:
    return model


def _autocast(model: Any, setup: Setup) -> Forward:
    return torch.autocast(setup.device, setup.dtype)(model)


class HalfModel:
    """A copy of the model in the row's dtype. Autocast gives cuDNN float16 whatever it is told."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self.model, self.dtype = copy.deepcopy(model).to(setup.dtype), setup.dtype

    def _rounded(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        input, *state = inputs
        return input.to(self.dtype), *(state and tree_map_only(Tensor, self._round, state))

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)

    def __call__(self, *inputs: Any) -> Any:
        return self.model(*self._rounded(inputs))


class StoredInHalf(HalfModel):
    """fxcast on such a copy. In inference its caller has the inputs in half already."""

    def __init__(self, model: Any, setup: Setup, inputs: tuple[Any, ...]) -> None:
        super().__init__(model, setup)
        self._compiled = fxcast(self.model, setup)
        self._inputs = None if model.training else self._rounded(inputs)

    def __call__(self, *inputs: Any) -> Any:
        return self._compiled(*(self._inputs or self._rounded(inputs)))


def _inductor(model: Any, setup: Setup) -> Forward:
    return torch.compile(model, backend=setup.compiler)


def _inductor_autocast(model: Any, setup: Setup) -> Forward:
    return _autocast(_inductor(model, setup), setup)


def _inductor_frozen(model: Any, setup: Setup) -> Forward:
    # Dynamo reads this flag too, so it cannot be one of `options`.
    return torch._inductor.config.patch(freezing=True)(_inductor(model, setup))


def _fbgemm(model: Any, setup: Setup) -> Forward:
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        raise ImportError("this build of torch has no FBGEMM")
    ops = torch.ops.quantized
    layers = [ops.linear_prepack_fp16(x.weight.detach(), x.bias.detach()) for x in model]

    def forward(input: Tensor) -> Tensor:
        for layer in layers:
            input = ops.linear_dynamic_fp16(input, layer)
        return input

    return forward


def _sru_scan(model: Any, setup: Setup) -> Forward:
    from sru.ops import elementwise_recurrence_inference as recurrence

    def forward(gates: Tensor, skip: Tensor, cell: Tensor) -> Tensor:
        options = 0, cell.shape[-1], False, True
        return recurrence(gates, skip, model.weight_c, model.bias, cell, *options)[0]

    return forward


def _stock_lstm(model: Any, setup: Setup) -> Forward:
    stock = fxcast(FirstOutput(model.stock), setup)
    return lambda inputs, *keeps: stock(inputs)


def _in_bfloat16(peer: Peer) -> Peer:
    """Whatever the row's dtype, and only on a CPU where that is a way to be fast."""

    def build(model: Any, setup: Setup) -> Forward:
        machine.require_bfloat16()
        return peer(model, setup._replace(dtype=torch.bfloat16))

    return build


PEERS: dict[str, Peer] = {
    "eager": _eager,
    "autocast": _autocast,
    "cuDNN autocast": _autocast,
    "cuDNN half model": HalfModel,
    "Inductor": _inductor,
    "Inductor autocast": _inductor_autocast,
    "Inductor frozen": _inductor_frozen,
    "ONNX Runtime": lambda model, setup: onnx_runtime(model.inner),
    "oneDNN bfloat16": _in_bfloat16(HalfModel),
    "OpenVINO bfloat16": _in_bfloat16(lambda model, setup: openvino(model.inner, setup.dtype)),
    "autocast bfloat16": _in_bfloat16(_autocast),
    "Inductor autocast bfloat16": _in_bfloat16(_inductor_autocast),
    "jax": lambda model, setup: Jax(model),
    "fxcast on nn.LSTM": _stock_lstm,
    "FBGEMM": _fbgemm,
    "sru": _eager,
    "sru kernel": _sru_scan,
    "fxcast on float32": fxcast,
    "fxcast unscaled": lambda model, setup: fxcast(model, setup, scale_gradients=False),
}
