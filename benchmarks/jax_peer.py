"""The handwritten loops, rewritten for `jax.lax.scan` with all that can leave the step outside."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import loops

Weights = dict[str, Any]


def _layer_norm_lstm(jax: Any, weights: Weights, inputs: Any) -> Any:
    def norm(name: str, x: Any) -> Any:
        standard = jax.nn.standardize(x, epsilon=1e-5)
        return standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def step(state: Any, from_input: Any) -> Any:
        hidden, cell = state
        gates = from_input + norm("hidden_norm", hidden @ recurrent)
        admit, forget, candidate, emit = jax.numpy.split(gates, 4, axis=1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jax.nn.tanh(candidate)
        hidden = jax.nn.sigmoid(emit) * jax.nn.tanh(norm("cell_norm", cell))
        return (hidden, cell), hidden

    recurrent, zeros = weights["from_hidden.weight"].T, jax.numpy.zeros_like(inputs[0])
    from_input = inputs @ weights["from_input.weight"].T + weights["from_input.bias"]
    return jax.lax.scan(step, (zeros, zeros), norm("input_norm", from_input))[1]


def _min_gru(jax: Any, weights: Weights, gates: Any, candidates: Any) -> Any:
    def step(hidden: Any, rows: Any) -> Any:
        hidden = (1 - rows[0]) * hidden + rows[0] * rows[1]
        return hidden, hidden

    return jax.lax.scan(step, jax.numpy.zeros_like(gates[0]), (gates, candidates))[1]


def _spiking(jax: Any, weights: Weights, currents: Any) -> Any:
    spike = jax.custom_vjp(lambda excess: (excess > 0).astype(excess.dtype))
    spike.defvjp(lambda x: (spike(x), x), lambda x, grad: (grad / (1 + 5 * abs(x)) ** 2,))

    def step(voltage: Any, current: Any) -> Any:
        voltage = weights["leak"] * voltage + current
        spikes = spike(voltage - 1)
        return voltage - jax.lax.stop_gradient(spikes), spikes

    return jax.lax.scan(step, jax.numpy.zeros_like(currents[0]), currents)[1]


def _selective_scan(jax: Any, weights: Weights, *inputs: Any) -> Any:
    def step(state: Any, rows: Any) -> Any:
        x, delta, b, c = rows
        state = jax.numpy.exp(delta[:, :, None] * a) * state + (delta * x)[:, :, None] * b[:, None]
        return state, jax.numpy.einsum("bdn,bn->bd", state, c)

    a = -jax.numpy.exp(weights["log_a"])
    return jax.lax.scan(step, jax.numpy.zeros((*inputs[0].shape[1:], loops.MODES)), inputs)[1]


_REWRITTEN = {
    loops.LayerNormLSTM: _layer_norm_lstm,
    loops.MinGRU: _min_gru,
    loops.Spiking: _spiking,
    loops.SelectiveScan: _selective_scan,
}


class Jax:
    """It shares the memory of the model's tensors. Forward and backward are one compiled call."""

    def __init__(self, model: nn.Module) -> None:
        import jax

        def train(weights: Weights, inputs: Any, grad: Any) -> Any:
            output, backward = jax.vjp(forward, weights, *inputs)
            return output, backward(grad)

        forward = functools.partial(_REWRITTEN[type(model)], jax)
        self._forward, self._train = jax.jit(forward), jax.jit(train)
        self._array = functools.cache(lambda tensor: jax.dlpack.from_dlpack(tensor.detach()))
        self._parameters = dict(model.named_parameters())
        self._weights = {name: self._array(x) for name, x in self._parameters.items()}

    def __call__(self, *inputs: Tensor) -> Tensor:
        output = self._forward(self._weights, *map(self._array, inputs))
        return torch.from_dlpack(output.block_until_ready())

    def train(self, inputs: Sequence[Tensor], grad_output: Tensor) -> Tensor:
        arrays, grad = list(map(self._array, inputs)), self._array(grad_output)
        output, (of_weights, *of_inputs) = self._train(self._weights, arrays, grad)
        grads = [*map(of_weights.get, self._parameters), *of_inputs]
        for leaf, grad in zip((*self._parameters.values(), *inputs), grads, strict=True):
            leaf.grad = torch.from_dlpack(grad.block_until_ready())
        return torch.from_dlpack(output)
