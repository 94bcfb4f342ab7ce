"""`python -m benchmarks --device cuda` for a rehearsal: the same rows, small, on stand-ins."""

import dataclasses
import functools
import sys

import pytest
import transformers

from benchmarks import machine, rows, workloads
from benchmarks.__main__ import main
from tests.kernels.cuda.stand_ins import use_cuda_code_on_the_cpu

_SMALL_MODELS = {
    "GPT2Config": {"n_layer": 1, "n_embd": 24, "vocab_size": 64},
    "BertConfig": {"num_hidden_layers": 1, "hidden_size": 24, "vocab_size": 64},
    "ResNetConfig": {"embedding_size": 4, "hidden_sizes": [16], "depths": [1]},
}


def _small(race):
    """Three steps, a batch of two and 16 units."""
    sizes = race.build.args[-3:]
    small = [3, 2, 16] if len(sizes) == 3 else [min(size, 2) for size in sizes]
    build = functools.partial(race.build.func, *race.build.args[:-3], *small, **race.build.keywords)
    return dataclasses.replace(race, build=build)


def _overriding(config, fields):
    """By the class, since transformers can replace its own module while it imports a model."""
    initialize = config.__init__
    return lambda self, **given: initialize(self, **given | fields)


if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    use_cuda_code_on_the_cpu(patch)
    patch.setitem(rows.ROWS, "cpu", [_small(race) for race in rows.ROWS["cuda"]])
    patch.setattr(machine, "roofline", lambda *_: machine.Roofline(1e11, 1e10))
    patch.setattr(machine, "require_bfloat16", lambda: None)  # The stand-ins are for a GPU.
    patch.setattr(workloads, "_IMAGE_SIZE", 16)
    for name, fields in _SMALL_MODELS.items():
        config = getattr(transformers, name)
        patch.setattr(config, "__init__", _overriding(config, fields))
    sys.exit(main([*sys.argv[1:], "--quick"]))
