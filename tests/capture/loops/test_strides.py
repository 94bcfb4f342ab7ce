"""Views, copies and random numbers depend on the order of a tensor's dimensions in memory."""

import pytest
import torch
import torch.nn.functional as F

from fxcast.runtime.loops import loop
from tests.capture.loops.helpers import Cell, Lowered, check


def _lowered(function):
    return check(function, Cell(), (6,), has_gradients=False, backend=Lowered())


def _by_columns(matrix):
    return matrix.t().contiguous().t()


def _clears_a_view_or_a_copy(h):
    h = h * 1
    h.flatten()[0] = 0
    return h


def _branches(h):
    return h if h.is_contiguous() else -h


def _drops(h):
    return F.dropout(h, 0.5)


@pytest.mark.parametrize("use", [_clears_a_view_or_a_copy, _branches, _drops])
def test_a_state_has_its_first_strides_at_the_first_step_alone(use):
    def run(cell, x):
        h, outputs = _by_columns(x[0]), []
        for step in x:
            outputs.append(h := step + use(h))
        return torch.stack(outputs)

    assert _lowered(run).loops == 1


def _settles_in_a_for(cell, x):
    near, far = _by_columns(x[0]), _by_columns(x[1])
    for step in x:
        near, far = _branches(far) * 2, step + _branches(near)
    return near, far


def _settles_in_a_while(cell, x):
    near, far, t = _by_columns(x[0]), _by_columns(x[1]), 0
    while t < len(x):
        near, far, t = _branches(far) * 2, x[t] + _branches(near), t + 1
    return near, far


@pytest.mark.parametrize("run", [_settles_in_a_for, _settles_in_a_while])
def test_strides_may_pass_from_one_state_to_another_before_they_settle(run):
    lowered = check(run, Cell(), (6, 9, 3, 2), backend=Lowered())
    assert lowered.graphs[0].graph.find_nodes(op="call_function", target=loop)
    assert not lowered.notes


def test_a_state_whose_strides_alternate_is_unrolled():
    def run(cell, x):
        h = x[0, :, :3].clone()
        for step in x:
            h = (_branches(h) + step[:, :3]).t()
        return h

    (note,) = _lowered(run).notes
    assert "order of a state's dimensions" in note and "contiguous()" in note


@pytest.mark.parametrize(
    "first",
    [lambda h: h[0].expand(3, 4), lambda h: h.repeat(1, 2)[:, ::2], lambda h: h[:1, :3].t()],
    ids=["expanded", "sliced", "column"],
)
def test_gaps_and_sizes_of_one_take_no_step_apart(first):
    def run(cell, x):
        h = first(x[0])
        for step in x:
            h = (step[:, : h.shape[1]] + h).tanh()
        return h

    assert _lowered(run).loops == 1
    assert not torch._dynamo.utils.get_compilation_metrics()[-1].restart_reasons


def _strides(tensors):
    return tensors, [tensor.stride() for tensor in tensors]


def test_what_is_taken_from_the_steps_has_eager_codes_strides():
    def run(cell, x):
        h, outputs = _by_columns(x[0]), []
        for step in x:
            gate = h.sigmoid()
            outputs.append(h := gate + step)
        return _strides([outputs[3], outputs[1:][1], sum(outputs), gate])

    assert _lowered(run).loops == 1


def test_a_later_loop_reads_items_with_eager_codes_strides():
    def run(cell, x):
        h = total = _by_columns(x[0])
        outputs = [h]
        for step in x:
            outputs.append(h := h + step)
        for output in outputs:
            total = total + _drops(output)
        return total

    assert _lowered(run).loops == 2


def test_images_with_channels_last_are_joined_as_in_eager_code():
    def run(cell, x):
        images = x[:, :, :, None, None].repeat(1, 1, 1, 2, 2)
        h, outputs = images[0].contiguous(memory_format=torch.channels_last), []
        for image in images:
            outputs.append(h := h + image)
        stacks = torch.stack(outputs), torch.stack(outputs, 1), torch.stack(outputs, -1)
        mixed = torch.cat([images[0], *outputs])
        return _strides([torch.cat(outputs), torch.cat(outputs, 1), mixed, *stacks])

    assert _lowered(run).loops == 1
