"""The `sru` package, compiled with no edit."""

import pytest
import torch
from torch.nn.utils import rnn

from tests.capture.helpers import Compiled, Wrapper, assert_matches_torch, assert_near
from tests.marks import sru_package

pytestmark = pytest.mark.filterwarnings("ignore:Running SRU on CPU", "ignore:.*is deprecated")


@pytest.fixture
def package():
    return sru_package()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bidirectional": True, "use_tanh": True, "rescale": True, "projection_size": 3},
        {"has_skip_term": False, "layer_norm": True, "v1": True},
    ],
)
def test_training_is_one_node_a_layer(package, options):
    model = package.SRU(5, 7, **options)
    compiled = Compiled(model)
    input = torch.randn(4, 3, 5, requires_grad=True)
    c0 = torch.randn(2, 3, model.output_size, requires_grad=True)
    assert_matches_torch(compiled, model, input, c0, torch.rand(4, 3) < 0.3)
    assert compiled.count("sru") == 2


def test_inference_is_one_graph_for_every_length(package):
    model = package.SRU(5, 7, dropout=0.2, rescale=True).eval()
    compiled = Compiled(model, dynamic=True)
    with torch.no_grad():
        for steps in (4, 9, 30):
            input = torch.randn(steps, 3, 5)
            assert_near(compiled(input), model(input))
    assert (len(compiled.graphs), compiled.count("sru")) == (1, 2)


def test_dropout_draws_the_packages_masks(package):
    model = package.SRU(5, 7, dropout=0.5, rnn_dropout=0.25)
    assert_matches_torch(Compiled(model, "eager"), model, torch.randn(4, 3, 5))


def test_a_two_dimensional_input_is_one_step(package):
    model = package.SRUCell(5, 7)
    assert_matches_torch(Compiled(model, "eager"), model, torch.randn(3, 5))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_packed_input(package, fullgraph):
    def run(module, packed):
        output, cells = module(packed)
        return rnn.pad_packed_sequence(output), cells

    model = Wrapper(package.SRU(5, 7, bidirectional=True), run)
    compiled = Compiled(model, fullgraph=fullgraph, dynamic=True)
    for lengths in ([2, 6, 4], [9, 1, 3, 8]):
        sequences = [torch.randn(n, 5, requires_grad=True) for n in lengths]
        assert_matches_torch(compiled, model, rnn.pack_sequence(sequences, enforce_sorted=False))
    assert (len(compiled.graphs), compiled.count("sru")) == (1, 2)


@pytest.mark.parametrize(("half", "dtype"), [(False, torch.float32), (True, torch.float16)])
def test_the_cuda_entry_keeps_its_dtypes_and_shapes(package, half, dtype):
    def run(gates, input, weights, cell):
        options = (0, 7, False, True, None, None, None, half)
        return package.ops.elementwise_recurrence_gpu(gates, input, *weights, cell, *options)

    gates, cell = torch.randn(3, 21).half(), torch.randn(3, 7)
    input, weights = torch.randn(3, 7), list(torch.randn(2, 14))
    found = Compiled(run, "eager")(gates, input, weights, cell)
    naive = package.ops.elementwise_recurrence_naive
    hidden, last = naive(gates.float(), input, *weights, cell, 0, 7, False, True)
    assert [result.dtype for result in found] == [dtype, dtype]
    assert_near([result.float() for result in found], [hidden[0], last])


def test_a_sequence_packed_in_a_graph_with_dynamic_shapes(package):
    model, input, lengths = package.SRU(6, 6), torch.randn(5, 3, 6), torch.tensor([4, 3, 2])

    def run(input, lengths):
        return model(rnn.pack_padded_sequence(input, lengths))[0].data

    assert_near(Compiled(run, dynamic=True)(input, lengths), run(input, lengths))
