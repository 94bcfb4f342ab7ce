"""What fxcast traces in one thread leaves the compiled code of others alone.

The main thread always compiles first. Without a GPU, the CUDA build of torch 2.11 crashes once the
first thread that made fake tensors has ended.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fxcast
from fxcast.torch_internals import aten_graphs
from tests.enabled.helpers import enabled
from tests.programs import compiled, error, net, rows


def calling(meanwhile):
    """A model that runs `meanwhile` in the middle of its call."""
    between = torch.compiler.disable(lambda: meanwhile() and None)
    return net(lambda self, x: (self.fc(x), between())[0])


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("wrap", [compiled, enabled])
@pytest.mark.parametrize("inspect", [fxcast.freeze, fxcast.explain, fxcast.compare])
def test_another_thread_serves_in_half_and_keeps_its_graph(inspect, wrap, is_warm):
    served, x, results = wrap(nn.Sequential(nn.Linear(16, 16), nn.Tanh())), rows(), []

    def serve():
        results.append(in_another_thread(lambda: served(x)))

    if is_warm:
        results.append(served(x))
    inspect(calling(serve), (x,))
    with torch.compiler.set_stance("fail_on_recompile"):
        expected = served(x)
    assert len(results) > is_warm and all(torch.equal(result, expected) for result in results)
    assert fxcast.report().graphs == 1


@pytest.mark.parametrize(
    "stance", [{"stance": "force_eager"}, {"skip_guard_eval_unsafe": True}], ids=str
)
def test_an_inspection_does_not_depend_on_the_stance(stance):
    model = net(lambda self, x: self.fc(x))
    with torch.compiler.set_stance(**stance):
        report = fxcast.explain(model, (rows(),))
    assert report.graphs == 1


def test_two_threads_freeze_in_turn():
    first_is_inside, second_is_inside, overlaps = threading.Event(), threading.Event(), []

    def linger():
        if not first_is_inside.is_set():
            first_is_inside.set()
            overlaps.append(second_is_inside.wait(0.5))

    models, x = [calling(linger), calling(second_is_inside.set)], rows()
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: first_is_inside.wait(60) and fxcast.freeze(models[1], (x,)))
        fxcast.freeze(models[0], (x,))
        second.result()
    assert overlaps == [False]
    assert all(model.state_dict()["fc.weight"].dtype == torch.float16 for model in models)
    later = nn.Linear(16, 16)
    assert 0 < error(compiled(later)(x), later(x)) < 3e-3


def test_another_thread_serves_while_a_step_is_compiled():
    served, x, results = compiled(nn.Linear(16, 16)), rows(), []
    expected = served(x)

    def step(state):
        results.append(in_another_thread(lambda: served(x)))
        return [state @ state]

    aten_graphs.Compiled(step, [], lambda sizes: [torch.empty(40, 40)], {}, {})
    assert torch.equal(results[0], expected)
