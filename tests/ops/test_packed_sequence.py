import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import rnn

from fxcast.ops import packed_sequence

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=5)


@given(LENGTHS, st.booleans(), st.sampled_from([(), (3,), (2, 3)]))
def test_ops_agree_with_their_stock_functions(lengths, batch_first, features):
    lengths, batch = torch.tensor(sorted(lengths, reverse=True)), len(lengths)
    input = torch.randn(*((batch, 7) if batch_first else (7, batch)), *features)
    data, sizes = packed_sequence.pack(input, lengths, batch_first)
    for op, args in {
        packed_sequence.pack: (input, lengths, batch_first),
        packed_sequence.pad: (data, sizes, batch_first, -2.5, 8, batch),
        packed_sequence.locate_rows: (sizes, len(data), 8, batch),
    }.items():
        torch.testing.assert_close(op(*args), packed_sequence.STOCK[op](*args), rtol=0, atol=0)


@given(LENGTHS)
def test_spread_pads_in_the_callers_order(lengths):
    packed = rnn.pack_sequence([torch.randn(n, 2) for n in lengths], enforce_sorted=False)
    padded, is_padding, index = packed_sequence.spread(packed)
    assert torch.equal(padded, rnn.pad_packed_sequence(packed)[0])
    assert torch.equal(is_padding, torch.arange(max(lengths))[:, None] >= torch.tensor(lengths))
    assert torch.equal(padded[index], packed.data)


def test_gradients():
    def round_trip(input):
        data, sizes = packed_sequence.pack(input, torch.tensor([3, 1]), True)
        return packed_sequence.pad(data.sin(), sizes, False, 1.0, 5, 2)[0]

    input = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(round_trip, input)


def test_opcheck():
    torch.library.opcheck(packed_sequence.order_rows, (torch.tensor([3, 1]), 4, 2, torch.empty(0)))
    torch.library.opcheck(packed_sequence.locate_rows, (torch.tensor([2, 1, 1]), 4, 5, 2))


def test_a_length_beyond_the_input_is_refused():
    with pytest.raises(RuntimeError, match="length of 5, but the input has only 4 steps"):
        packed_sequence.pack(torch.randn(4, 2, 3), torch.tensor([5, 1]), False)


@pytest.mark.parametrize("sizes", [[2, 1], [1, 2, 1], [3, 1], []])
def test_batch_sizes_that_do_not_fit_the_data_are_refused(sizes):
    with pytest.raises(RuntimeError, match="Build the PackedSequence with pack_padded_sequence"):
        packed_sequence.pad(
            torch.randn(4, 3), torch.tensor(sizes, dtype=torch.int64), False, 0.0, 3, 2
        )
