"""Float32 models and their inputs. The weights are random, so nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.utils.flop_counter import FlopCounterMode

from fxcast.ops.sru_scan import sru as sru_recurrence

_LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
_CONTEXT_TOKENS = 32
_IMAGE_SIZE = 224


@dataclass
class Workload:
    model: nn.Module
    """Returns one tensor, or that and then its state."""
    inputs: tuple[Any, ...]
    flops: int
    """Of the products in one forward."""
    saved_bytes: int = 0
    """What backward cannot do without, beyond the inputs. Counted where traffic sets the floor."""
    reference: Callable[..., Tensor] | None = None
    """What the contenders must agree with, if not the model in eager mode."""
    rewind: Callable[[], None] = lambda: None
    """Undoes what a call did to the inputs."""


def _with_tokens(model: nn.Module, tokens: int, *inputs: Any) -> Workload:
    """For a model that multiplies each token by each of its matrices once."""
    weights = sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)
    return Workload(model, inputs, 2 * weights * tokens)


def _counted(model: nn.Module, *inputs: Any) -> Workload:
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*inputs)
    return Workload(model, inputs, counter.get_total_flops())


def _features(device: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Any) -> Tensor:
        return self.inner(*inputs)[0]


class Packed(FirstOutput):
    def forward(self, *inputs: Any) -> Tensor:
        padded, lengths = inputs
        packed = rnn.pack_padded_sequence(padded, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.inner(packed)[0])[0]


class CellLoop(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(size, size)

    def forward(self, input: Tensor) -> Tensor:
        state, outputs = None, []
        for step in input.unbind():
            state = self.cell(step, state)
            outputs.append(state[0])
        return torch.stack(outputs)


class Decoder(nn.Module):
    """Each step's input comes from the step before, so the loop is no sequence op."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(size, size)

    def forward(self, input: Tensor) -> Tensor:
        state, fed_back = None, 0
        for step in input.unbind():
            state = self.cell(step + fed_back, state)
            fed_back = state[0]
        return fed_back


class Frame(nn.Module):
    """A streaming model, such as a noise suppressor, whose caller keeps the state."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.before, self.after = nn.Linear(size, size), nn.Linear(size, size)
        self.gru = nn.GRU(size, size, num_layers=2)

    def forward(self, input: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        output, hidden = self.gru(self.before(input), hidden)
        return self.after(output), hidden


class Scan(nn.Module):
    """The SRU recurrence without the product before it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight_c = nn.Parameter(torch.rand(2 * size) - 0.5)
        self.bias = nn.Parameter(torch.zeros(2 * size))

    def forward(self, gates: Tensor, skip: Tensor, cell: Tensor) -> Tensor:
        weights = self.weight_c.to(cell.dtype), self.bias.to(cell.dtype)
        options = cell.shape[-1], False, True, False, gates.dtype == torch.float16
        return sru_recurrence(gates, skip, *weights, cell, None, None, None, *options)[0]


def sequence(kind: str, steps: int, batch: int, size: int, device: str, **options: Any) -> Workload:
    model = FirstOutput(_LAYERS[kind](size, size, **options)).to(device)
    return _with_tokens(model, steps * batch, _features(device, steps, batch, size))


def packed(steps: int, batch: int, size: int, device: str) -> Workload:
    model = Packed(nn.LSTM(size, size, bidirectional=True)).to(device)
    lengths = torch.linspace(max(1, steps // 10), steps, batch).long()[torch.randperm(batch)]
    return _with_tokens(model, int(lengths.sum()), _features(device, steps, batch, size), lengths)


def cells(steps: int, batch: int, size: int, device: str) -> Workload:
    model = CellLoop(size).to(device)
    return _with_tokens(model, steps * batch, _features(device, steps, batch, size))


def decoder(steps: int, batch: int, size: int, device: str) -> Workload:
    model = Decoder(size).to(device)
    return _with_tokens(model, steps * batch, _features(device, steps, batch, size))


def step(batch: int, size: int, device: str) -> Workload:
    input, *state = (torch.randn(batch, size, device=device) for _ in range(3))
    return _with_tokens(nn.LSTMCell(size, size).to(device), batch, input, tuple(state))


def frame(batch: int, size: int, device: str) -> Workload:
    input, hidden = (torch.randn(count, batch, size, device=device) for count in (1, 2))
    return _with_tokens(Frame(size).to(device), batch, input, hidden)


def sru(steps: int, batch: int, size: int, device: str) -> Workload:
    from sru import SRU

    model = FirstOutput(SRU(size, size, num_layers=2)).to(device)
    return _with_tokens(model, steps * batch, _features(device, steps, batch, size))


def scan(steps: int, batch: int, size: int, device: str) -> Workload:
    dtype = torch.float32 if device == "cpu" else torch.float16
    model = Scan(size).to(device)
    gates, skip = (_features(device, steps, batch, k * size, dtype=dtype) for k in (3, 1))
    return Workload(
        model,
        (gates, skip, torch.zeros(batch, size, device=device)),
        flops=0,
        saved_bytes=4 * skip.numel(),
        # float64 runs in plain torch on every device.
        reference=lambda *inputs: model(*(input.double() for input in inputs)),
    )


def linear(batch: int, narrow: int, wide: int, device: str) -> Workload:
    """24 layers, so that the weights come from memory and not from a cache."""
    layers = [nn.Linear(*sizes) for sizes in [(narrow, wide), (wide, narrow)] * 12]
    for layer in layers:
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="linear")
    return _with_tokens(nn.Sequential(*layers).to(device), batch, _features(device, batch, narrow))


def distilgpt2(batch: int, device: str) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    decoder = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device).eval()
    tokens = torch.randint(decoder.config.vocab_size, (batch, _CONTEXT_TOKENS + 1), device=device)
    with torch.no_grad():
        past = decoder(tokens[:, :-1]).past_key_values
    context = [(layer, layer.keys, layer.values) for layer in past.layers]

    def rewind() -> None:
        for layer, keys, values in context:
            layer.keys, layer.values = keys, values

    workload = _counted(FirstOutput(decoder), tokens[:, -1:].clone(), past)
    workload.rewind = rewind
    return workload


def minilm(batch: int, steps: int, device: str) -> Workload:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        intermediate_size=1536,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model = FirstOutput(BertModel(config, add_pooling_layer=False)).to(device)
    return _counted(model, torch.randint(config.vocab_size, (batch, steps), device=device))


def resnet(batch: int, device: str, **architecture: Any) -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(id2label={i: str(i) for i in range(1000)}, **architecture)
    model = FirstOutput(ResNetForImageClassification(config))
    for name, weight in model.named_parameters():
        if name.endswith("layer.2.normalization.weight"):
            # With residual branches at full scale, the gradients of a random ResNet are chaotic.
            nn.init.constant_(weight, 0.1)
    return _counted(
        model.to(device), torch.randn(batch, 3, _IMAGE_SIZE, _IMAGE_SIZE, device=device)
    )
