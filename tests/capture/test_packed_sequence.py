import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from fxcast.backend import fxcast
from tests.capture.helpers import Compiled, Wrapper, assert_matches_torch
from tests.marks import slow, sweep

BATCHES = [[6, 4, 2], [9, 8, 3], [8, 8, 7], [12, 5, 4]]


def round_trip(is_sorted):
    def run(module, input, lengths):
        packed = rnn.pack_padded_sequence(input, lengths, True, is_sorted)
        output, (hidden, _) = module(packed)
        padded, lengths = rnn.pad_packed_sequence(output, batch_first=True)
        return padded.sum(1) / lengths[:, None], padded, hidden[-1]

    return Wrapper(nn.LSTM(5, 7, bidirectional=True), run)


def shuffled(lengths, is_sorted, turn):
    return lengths if is_sorted else lengths[turn:] + lengths[:turn]


@pytest.mark.parametrize(
    ("compiler", "is_sorted", "convert", "dynamic", "graphs"),
    [
        ("aot_eager", True, torch.tensor, True, 1),
        ("eager", False, torch.tensor, None, 2),
        ("eager", False, list, True, 1),
        ("eager", True, list, None, 2),
        slow("inductor", False, torch.tensor, True, 1),
    ],
)
def test_one_graph_packs_any_lengths(compiler, is_sorted, convert, dynamic, graphs):
    model = round_trip(is_sorted)
    compiled = Compiled(model, compiler, dynamic=dynamic)
    for turn, lengths in enumerate([*BATCHES, [1, 1, 1]]):
        input = torch.randn(3, 13 + turn, 5, requires_grad=True)
        assert_matches_torch(compiled, model, input, convert(shuffled(lengths, is_sorted, turn)))
    assert len(compiled.graphs) == compiled.count("lstm") == graphs


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_graph_takes_any_packed_sequence(is_sorted, fullgraph):
    module = nn.GRU(5, 7)
    compiled = Compiled(module, fullgraph=fullgraph, dynamic=True)
    for turn, lengths in enumerate([*BATCHES, [5, 4, 4, 2, 1], [3, 2]]):
        sequences = [torch.randn(n, 5) for n in shuffled(lengths, is_sorted, turn)]
        packed = rnn.pack_sequence(sequences, is_sorted)
        assert_matches_torch(compiled, module, packed)
        assert type(compiled(packed)[0]) is rnn.PackedSequence
    assert len(compiled.graphs) == compiled.count("gru") == 1


def test_one_graph_packs_a_list_in_any_order():
    model = Wrapper(nn.GRU(5, 7), lambda module, xs: module(rnn.pack_sequence(xs, False)))
    compiled = Compiled(model, dynamic=True)
    for turn, lengths in enumerate(BATCHES):
        sequences = [torch.randn(n, 5, requires_grad=True) for n in shuffled(lengths, False, turn)]
        assert_matches_torch(compiled, model, sequences)
    assert len(compiled.graphs) == 1


def test_the_batch_of_a_packed_input_is_an_ordinary_size():
    def run(module, packed):
        return [row * 2 for row in module(packed)[1][0]]

    model = Wrapper(nn.GRU(5, 7), run)
    compiled = Compiled(model, "eager")
    for lengths in ([4, 2], [4, 1, 1]):
        packed = rnn.pack_sequence([torch.randn(n, 5) for n in lengths])
        assert_matches_torch(compiled, model, packed)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_without_fullgraph_the_module_is_still_captured(is_sorted):
    model = round_trip(is_sorted)
    compiled = Compiled(model, "eager", fullgraph=False)
    assert_matches_torch(compiled, model, torch.randn(3, 7, 5), torch.tensor([6, 4, 2]))
    assert (compiled.count("lstm"), compiled.count("pad")) == (1, 1)


def rebuilt(module, packed):
    return module(rnn.PackedSequence(packed.data.relu(), packed.batch_sizes))


def rebuilt_without_inverse(module, packed):
    return module(rnn.PackedSequence(packed.data.relu(), packed.batch_sizes, packed.sorted_indices))


def attend(module, packed):
    output, lengths = rnn.pad_packed_sequence(module(packed)[0], batch_first=True)
    is_padding = torch.arange(output.size(1))[None] >= lengths[:, None]
    weights = output[..., 0].masked_fill(is_padding, -torch.inf).softmax(1)
    last = output[torch.arange(len(lengths)), lengths - 1]
    return weights[:, None] @ output, output.max(1).values, output[:, -1], last


def repacked(module, packed):
    padded, lengths = rnn.pad_packed_sequence(module(packed)[0])
    return module(rnn.pack_padded_sequence(F.gelu(padded), lengths, enforce_sorted=False))


USES = {
    "constructor": rebuilt,
    "constructor without the inverse": rebuilt_without_inverse,
    "replace": lambda module, packed: module(packed._replace(data=packed.data * 2)),
    "to": lambda module, packed: module(packed.to(module.weight_ih_l0.dtype)),
    "unpack": lambda module, packed: rnn.unpack_sequence(module(packed)[0]),
    "checkpoint": lambda module, packed: checkpoint(lambda: module(packed), use_reentrant=False),
    "attention": attend,
    "pack again": repacked,
    "padded into a module": lambda module, packed: module(rnn.pad_packed_sequence(packed)[0]),
}


@pytest.mark.parametrize("use", sweep(USES, quick_every=3))
def test_what_models_do_with_a_packed_sequence(use):
    def run(module, input, lengths):
        return USES[use](module, rnn.pack_padded_sequence(input, lengths, enforce_sorted=False))

    model = Wrapper(nn.GRU(5, 5), run)
    input = torch.randn(7, 3, 5, requires_grad=True)
    assert_matches_torch(Compiled(model), model, input, torch.tensor([2, 6, 4]))


def pack_twice(module, input, lengths):
    first, second = (module(rnn.pack_padded_sequence(x, lengths)) for x in (input, input * 2))
    return first[0].data * 2, second[0].data.sin()


def pack_constant_length(module, input, lengths):
    return module(rnn.pack_padded_sequence(input[:, :1], [4]))


def pack_in_checkpoint(module, input, lengths):
    def run(input):
        return rnn.pad_packed_sequence(module(rnn.pack_padded_sequence(input, lengths))[0])[0]

    return checkpoint(run, input, use_reentrant=False).sin()


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("run", [pack_twice, pack_constant_length, pack_in_checkpoint])
def test_packed_sizes_survive_the_compilers_rewrites(run, compiler):
    model, input = Wrapper(nn.GRU(5, 7), run), torch.randn(7, 3, 5, requires_grad=True)
    assert_matches_torch(Compiled(model, compiler), model, input, torch.tensor([6, 4, 2]))


def test_without_kernels_no_fxcast_op_is_left():
    model = round_trip(is_sorted=False)
    compiled = Compiled(model, "eager", kernels=False)
    assert_matches_torch(compiled, model, torch.randn(3, 7, 5), torch.tensor([4, 6, 2]))
    assert "ops.fxcast" not in compiled.graphs[0].code


def test_without_kernels_a_tracing_compiler_leaves_packing_to_torch():
    model, args = round_trip(is_sorted=False), (torch.randn(3, 7, 5), torch.tensor([4, 6, 2]))
    options = {"kernels": False, "compiler": "aot_eager"}
    with pytest.raises(RuntimeError, match="Give fxcast kernels=True"):
        torch.compile(model, backend=fxcast, options=options, fullgraph=True)(*args)
    assert_matches_torch(torch.compile(model, backend=fxcast, options=options), model, *args)


def test_token_ids_can_be_packed():
    def run(module, ids, lengths):
        return rnn.pad_packed_sequence(rnn.pack_padded_sequence(ids, lengths), padding_value=-1)

    model = Wrapper(nn.Identity(), run)
    assert_matches_torch(Compiled(model), model, torch.randint(9, (4, 2)), torch.tensor([3, 1]))


@pytest.mark.parametrize(
    ("lengths", "total_length"),
    [([2, 4, 3], None), ([4, 2, 0], None), ([4, 2], None), ([4, 2, 1], 3)],
)
def test_bad_lengths_raise_what_torch_raises(lengths, total_length):
    def run(input, lengths):
        packed = rnn.pack_padded_sequence(input, lengths)
        return rnn.pad_packed_sequence(packed, total_length=total_length)

    args = torch.randn(4, 3, 5), torch.tensor(lengths)
    with pytest.raises((RuntimeError, ValueError)) as eager:
        run(*args)
    with pytest.raises(eager.type, match=re.escape(str(eager.value))):
        Compiled(run)(*args)


def test_a_state_for_another_batch_is_refused():
    packed = rnn.pack_padded_sequence(torch.randn(4, 3, 5), [4, 2, 1])
    with pytest.raises(RuntimeError, match=re.escape("Expected hidden size (1, 3, 7), got [1, 2")):
        Compiled(nn.GRU(5, 7), "eager")(packed, torch.randn(1, 2, 7))
