"""Plot the error of float16 gradients against the size of the loss. It downloads distilgpt2."""

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from tqdm import tqdm

from benchmarks import chart

_MODEL, _LAYERS, _TOKENS = "distilbert/distilgpt2", 3, 64
_EXPONENTS = range(-48, 33, 4)
_FIRST_SCALE_EXPONENT = 16


def _measure(loss: Tensor, weights: list[Tensor], expected: list[Tensor], exponent: int) -> float:
    """The median relative error of the weights' gradients. Infinite if one overflows."""
    size = 2.0**exponent
    found = torch.autograd.grad(loss * size, weights, retain_graph=True)
    pairs = zip(found, expected, strict=True)
    errors = [float((got / size - want).norm() / want.norm()) for got, want in pairs]
    return statistics.median(errors) if all(map(math.isfinite, errors)) else math.inf


def curves() -> dict[str, list[float]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(_MODEL, n_layer=_LAYERS).eval()
    encode = AutoTokenizer.from_pretrained(_MODEL)
    tokens = encode(topics["assignment"], return_tensors="pt", truncation=True, max_length=_TOKENS)
    inputs = {"input_ids": tokens.input_ids, "labels": tokens.input_ids, "use_cache": False}
    weights = [weight for weight in model.parameters() if weight.dim() == 2]
    expected = list(torch.autograd.grad(model(**inputs).loss, weights))

    def errors(forward: Callable[..., Tensor]) -> Callable[[int], float]:
        loss = forward(**inputs)["loss"]
        return functools.cache(functools.partial(_measure, loss, weights, expected))

    autocast = errors(torch.autocast("cpu", torch.float16)(model))
    # Unlike Inductor, this compiler keeps every rounding.
    ours = errors(torch.compile(model, backend="fxcast", options={"compiler": "eager"}))
    contenders = {
        "autocast": autocast,
        "autocast, GradScaler's first scale": lambda x: autocast(x + _FIRST_SCALE_EXPONENT),
        "fxcast": ours,
    }
    return {name: list(map(at, tqdm(_EXPONENTS, desc=name))) for name, at in contenders.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the plot, as .svg or .png")
    path, found = parser.parse_args().file, curves()
    for name, errors in found.items():
        print(name, *(f"{error:.2g}" for error in errors))
    chart.draw_gradient_errors(path, [2.0**exponent for exponent in _EXPONENTS], found)


if __name__ == "__main__":
    main()
