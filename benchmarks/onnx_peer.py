"""A recurrent layer as one ONNX node with constant weights, which ONNX Runtime packs once.

An exporter would surround that node with transposes and state set-up, and slow the peer down.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where torch keeps each of ONNX's gates."""


def _stacked(layer: nn.RNNBase, name: str) -> Tensor:
    order = _GATE_ORDER[type(layer).__name__]
    suffixes = ("", "_reverse") if layer.bidirectional else ("",)
    directions = [getattr(layer, f"{name}_l0{suffix}").chunk(len(order)) for suffix in suffixes]
    return torch.stack([torch.cat([gates[i] for i in order]) for gates in directions]).detach()


def serialize(layer: nn.RNNBase, shape: Sequence[int] | None = None) -> bytes:
    """For inputs of one `shape`; or of any, and then with each sequence's length beside them."""
    from onnx import TensorProto, helper, numpy_helper

    inputs = [helper.make_tensor_value_info("input", TensorProto.FLOAT, shape)]
    if shape is None:
        inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT32, None))
    kind = type(layer).__name__
    weights = {
        "W": _stacked(layer, "weight_ih"),
        "R": _stacked(layer, "weight_hh"),
        "B": torch.cat([_stacked(layer, "bias_ih"), _stacked(layer, "bias_hh")], dim=1),
    }
    node = helper.make_node(
        kind,
        ["input", *weights, *(x.name for x in inputs[1:])],
        ["hidden"],
        hidden_size=layer.hidden_size,
        direction="bidirectional" if layer.bidirectional else "forward",
        linear_before_reset=1 if kind == "GRU" else None,
    )
    graph = helper.make_graph(
        [node],
        kind,
        inputs,
        [helper.make_tensor_value_info("hidden", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weight.numpy(), name) for name, weight in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def onnx_runtime(layer: nn.RNNBase) -> Callable[..., Tensor]:
    import numpy
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(serialize(layer), options, ["CPUExecutionProvider"])

    def forward(input: Tensor, lengths: Tensor | None = None) -> Tensor:
        steps, batch, _ = input.shape
        counts = numpy.full(batch, steps) if lengths is None else lengths.numpy()
        feed = {"input": input.detach().numpy(), "lengths": counts.astype("int32")}
        return torch.from_numpy(session.run(None, feed)[0]).transpose(1, 2)

    return forward
