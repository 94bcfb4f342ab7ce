"""A recurrent layer in OpenVINO, compiled for each shape of input, which is its fastest way."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.onnx_peer import serialize

_PRECISIONS = {torch.float32: "f32", torch.bfloat16: "bf16"}


def _core() -> Any:
    # Importing its model converter would send telemetry. The runtime does without it.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import onnx  # noqa: F401
    import openvino

    return openvino.Core()


def openvino(layer: nn.RNNBase, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    core = _core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": _PRECISIONS[dtype],
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        # It would pin the calling thread too, which the other contenders share.
        "ENABLE_CPU_PINNING": False,
    }

    @functools.cache
    def request(shape: torch.Size) -> Any:
        model = core.read_model(serialize(layer, shape))
        return core.compile_model(model, "CPU", settings).create_infer_request()

    def forward(input: Tensor) -> Tensor:
        array = input.detach().numpy()
        results = request(input.shape).infer([array], share_inputs=True, share_outputs=True)
        return torch.from_numpy(results[0]).transpose(1, 2)

    return forward
