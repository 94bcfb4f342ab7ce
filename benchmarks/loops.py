"""Recurrent loops as people write them by hand."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload

MODES = 16


class LayerNormLSTM(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_input = nn.Linear(size, 4 * size)
        self.from_hidden = nn.Linear(size, 4 * size, bias=False)
        self.input_norm, self.hidden_norm = nn.LayerNorm(4 * size), nn.LayerNorm(4 * size)
        self.cell_norm = nn.LayerNorm(size)
        # At 1 the untrained cell is chaotic, and amplifies any rounding.
        nn.init.constant_(self.hidden_norm.weight, 0.2)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden, cell, outputs = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0]), []
        for input in inputs:
            from_input = self.input_norm(self.from_input(input))
            gates = from_input + self.hidden_norm(self.from_hidden(hidden))
            admit, forget, candidate, emit = gates.chunk(4, dim=1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * self.cell_norm(cell).tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class HandwrittenLSTM(nn.Module):
    """With the weights of `stock`. Where `keeps` is 0, an episode ends and the state is cleared."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.stock = nn.LSTM(size, size)

    def forward(self, inputs: Tensor, keeps: Tensor | None = None) -> Tensor:
        hidden, cell, outputs = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0]), []
        lstm = self.stock
        for t in range(len(inputs)):
            if keeps is not None:
                hidden, cell = keeps[t] * hidden, keeps[t] * cell
            gates = F.linear(inputs[t], lstm.weight_ih_l0, lstm.bias_ih_l0)
            gates = gates + F.linear(hidden, lstm.weight_hh_l0, lstm.bias_hh_l0)
            admit, forget, candidate, emit = gates.chunk(4, dim=1)
            cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            hidden = emit.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs)


class MinGRU(nn.Module):
    """Its recurrence alone."""

    def forward(self, gates: Tensor, candidates: Tensor) -> Tensor:
        hidden, outputs = torch.zeros_like(gates[0]), []
        for gate, candidate in zip(gates, candidates, strict=True):
            hidden = (1 - gate) * hidden + gate * candidate
            outputs.append(hidden)
        return torch.stack(outputs)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Spiking(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.leak = nn.Parameter(torch.full((size,), 0.75))

    def forward(self, currents: Tensor) -> Tensor:
        voltage, spikes = torch.zeros_like(currents[0]), []
        for current in currents:
            voltage = self.leak * voltage + current
            spikes.append(Spike.apply(voltage - 1))
            voltage = voltage - spikes[-1].detach()
        return torch.stack(spikes)


class SelectiveScan(nn.Module):
    """Mamba's recurrence alone."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.log_a = nn.Parameter(torch.arange(1.0, MODES + 1).log().repeat(size, 1))

    def forward(self, x: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> Tensor:
        a, state, outputs = -self.log_a.exp(), x.new_zeros(*x.shape[1:], MODES), []
        for t in range(len(x)):
            decay = (delta[t, :, :, None] * a).exp()
            state = decay * state + (delta[t] * x[t])[:, :, None] * b[t, :, None]
            outputs.append(torch.einsum("bdn,bn->bd", state, c[t]))
        return torch.stack(outputs)


class AttentionDecoder(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell, self.score = nn.GRUCell(2 * size, size), nn.Linear(size, 1, bias=False)
        self.query, self.key = nn.Linear(size, size), nn.Linear(size, size, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        memory, hidden, outputs = inputs.transpose(0, 1), inputs.mean(0), []
        keys = self.key(memory)
        for input in inputs:
            weights = self.score((keys + self.query(hidden)[:, None]).tanh()).softmax(1)
            hidden = self.cell(torch.cat([input, (weights * memory).sum(1)], -1), hidden)
            outputs.append(hidden)
        return torch.stack(outputs)


class ConvGRU(nn.Module):
    CHANNELS = 4

    def __init__(self) -> None:
        super().__init__()
        self.gates = nn.Conv1d(2 * self.CHANNELS, 2 * self.CHANNELS, 3, padding=1)

    def forward(self, inputs: Tensor) -> Tensor:
        frames, outputs = inputs.unflatten(2, (self.CHANNELS, -1)), []
        state = torch.zeros_like(frames[0])
        for frame in frames:
            update, candidate = self.gates(torch.cat([frame, state], 1)).chunk(2, 1)
            state = state + update.sigmoid() * (candidate.tanh() - state)
            outputs.append(state)
        return torch.stack(outputs)


class Forecaster(nn.Module):
    """With the layers and sizes of PyTorch's `time_sequence_prediction` example."""

    def __init__(self) -> None:
        super().__init__()
        self.lower, self.upper = nn.LSTMCell(1, 51), nn.LSTMCell(51, 51)
        self.head = nn.Linear(51, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        zeros, outputs = inputs.new_zeros(inputs.shape[1], 51), []
        lower = upper = zeros, zeros
        for input in inputs:
            lower = self.lower(input, lower)
            upper = self.upper(lower[0], upper)
            outputs.append(self.head(upper[0]))
        return torch.stack(outputs)


class RunningMaximum(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.rand(size))

    def forward(self, inputs: Tensor) -> Tensor:
        peak, outputs = self.start.expand_as(inputs[0]), []
        for input in inputs:
            peak = torch.maximum(peak, input)
            outputs.append(peak)
        return torch.stack(outputs)


def _workload(model: nn.Module, flops: int, device: str, *inputs: Tensor) -> Workload:
    return Workload(model.to(device), tuple(x.to(device).requires_grad_() for x in inputs), flops)


def _with_products(make: Callable[[int], nn.Module], matrices: int) -> Callable[..., Workload]:
    def build(steps: int, batch: int, size: int, device: str) -> Workload:
        flops = 2 * steps * batch * matrices * size * size
        return _workload(make(size), flops, device, torch.randn(steps, batch, size))

    return build


layer_norm_lstm = _with_products(LayerNormLSTM, 8)
handwritten_lstm = _with_products(HandwrittenLSTM, 8)
attention_decoder = _with_products(AttentionDecoder, 11)
conv_gru = _with_products(lambda size: ConvGRU(), 0)
spiking = _with_products(Spiking, 0)


def lstm_with_resets(steps: int, batch: int, size: int, device: str) -> Workload:
    """No episode ends, so that `nn.LSTM` agrees. The time does not depend on that."""
    workload = handwritten_lstm(steps, batch, size, device)
    workload.inputs += (torch.ones(steps, batch, 1, device=device),)
    return workload


def min_gru(steps: int, batch: int, size: int, device: str) -> Workload:
    shape = steps, batch, size
    return _workload(MinGRU(), 0, device, torch.rand(shape), torch.randn(shape))


def selective_scan(steps: int, batch: int, size: int, device: str) -> Workload:
    x, delta = torch.randn(steps, batch, size), torch.rand(steps, batch, size) / 10
    b, c = (torch.randn(steps, batch, MODES) for _ in range(2))
    return _workload(SelectiveScan(size), 0, device, x, delta, b, c)
