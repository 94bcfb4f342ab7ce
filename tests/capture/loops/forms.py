"""The ways in which people write a loop that can become a scan."""

import collections
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.capture.loops.helpers import Spike, into

FORMS = []
State = collections.namedtuple("State", "h c")


@into(FORMS)
def range_and_append(cell, x):
    h, outputs = torch.zeros_like(x[0]), []
    for t in range(x.size(0)):
        h = cell(x[t], h)
        outputs.append(h)
    return torch.stack(outputs), h, outputs[-1], outputs[0], t, len(outputs)


@into(FORMS)
def backward_with_insert(cell, x):
    h, outputs = x[0], []
    for t in range(len(x) - 1, -1, -1):
        h = cell(x[t], h)
        outputs.insert(0, h)
    return torch.cat(outputs, dim=-1)


@into(FORMS)
def returns_that_read_the_item_just_inserted(cell, x):
    returns = [x[-1]]
    for step in reversed(x.unbind()):
        returns.insert(0, cell(step, returns[0]) + returns[-1])
        returns.insert(0, returns[0] - returns[1] / 2)
    return torch.stack(returns), returns[0]


@into(FORMS)
def steps_that_read_the_first_output(cell, x):
    h, outputs = x[0], []
    for step in x:
        h = cell(step, h)
        outputs.append(h * outputs[0] if outputs else h)
    return torch.stack(outputs)


@into(FORMS, lengths=(6, 11))
def delay_line_that_starts_from_numbers(cell, x):
    last, earlier, outputs = 0.0, 0.0, []
    for step in x:
        last, earlier = cell(step - earlier / 2, step + last), last
        outputs.append(last)
    return torch.stack(outputs)


@into(FORMS, lengths=(6, 11))
def delay_line_that_starts_from_none(cell, x):
    last = earlier = None
    for step in x:
        last, earlier = step if earlier is None else cell(step, earlier), last
    return last + earlier


@into(FORMS)
def substeps_that_combine_both_numbers(cell, x):
    h, fine = x[0], x.repeat_interleave(4, 0)
    for t in range(len(x)):
        for k in range(4):
            h = cell(fine[4 * t + k] * (t + k / 4), h)
    return h


@into(FORMS)
def reversed_with_reverse(cell, x):
    h, outputs = x[0], [x[1]]
    for step in reversed(x.unbind()):
        h = cell(step, h)
        outputs += [h]
    outputs.reverse()
    return torch.stack(outputs, 1), torch.stack(outputs[::-1]), torch.cat(outputs[1:])


@into(FORMS, lengths=(7, 12))
def strides_and_offsets(cell, x):
    h = x[0]
    for t in range(1, len(x) - 1, 2):
        h = cell(x[t + 1] - x[t - 1], h) + x[-t]
    return h


@into(FORMS)
def index_that_wraps_around(cell, x):
    h = x[0]
    for t in range(len(x)):
        h = cell(x[t - 1], h) + x[t // 2]
    return h


@into(FORMS)
def schedule_in_a_buffer(cell, x):
    h = x.new_zeros(3, 4)
    for t in range(len(x)):
        h = cell.schedule[t] * cell(x[t], h)
    return h


@into(FORMS)
def any_dimension(cell, x):
    y, z, h = x.transpose(0, 1), x.permute(1, 2, 0), x[0]
    for t in range(y.shape[1]):
        h = cell(y[:, t] + z[..., t], h) * y[None, :, t, :1][0] + y[:, t : t + 1, :].sum(1)
        h = h + z.select(2, t) + (2 * x)[t]
    return h


@into(FORMS, lengths=(6, 11), is_slow=True)
def window(cell, x):
    h = x[0]
    for t in range(len(x) - 2):
        h = cell(x[t : t + 3].mean(0), h) + x.narrow(0, t, 2).sum(0)
    return h


@into(FORMS, lengths=(8, 11), is_slow=True)
def wide_pieces(cell, x):
    y, h, outputs = x.repeat(1, 2, 1).flatten(0, 1), x[0], []
    for one, other in zip(y.split(6), y.chunk(len(x)), strict=True):
        outputs.append(h := cell(one[:3] * other[3:], h))
    return torch.vstack(outputs), torch.hstack(outputs)


@into(FORMS)
def split_chunk_zip_and_enumerate(cell, x):
    y, h = x.transpose(0, 1), x[0]
    for t, (one, other, row) in enumerate(zip(y.split(1, dim=1), y.chunk(len(x), 1), x), 1):  # noqa: B905
        h = cell((one * other).squeeze(1) + row, h) / t
    return h


@into(FORMS, is_slow=True)
def unbound_and_indexed(cell, x):
    h, inputs, outputs = x[0], x.unbind(0), []
    for i in list(range(len(inputs)))[::-1]:
        h = cell(inputs[i], h)
        outputs.extend([h, -h])
    return torch.stack(list(reversed(outputs))), sum(outputs)


@into(FORMS, loops=2)
def fed_back_after_the_input(cell, x):
    h, outputs = x[0], []
    for step in x:
        h = cell(step, h)
        output = h.sin()
        outputs += [output]
    for _ in range(2 * len(x)):
        h = cell(output, h)
        output = h.sin()
        outputs += [output]
    return torch.cat(outputs, 1)


@into(FORMS)
def counted_while(cell, x):
    h, t = x[0], 0
    while t < x.size(0):
        h = cell(x[t], h)
        t += 1
    return h, t


@into(FORMS, is_slow=True)
def while_counting_down_from_none(cell, x):
    h, t, outputs = None, len(x) - 1, []
    while t >= 0:
        h = x[t].cos() if h is None else cell(x[t], h)
        outputs.append(h)
        t -= 1
    return torch.stack(outputs), t


@into(FORMS)
def while_the_list_is_short(cell, x):
    cell.state, outputs = x[0], []
    while len(outputs) < x.size(0) - 1:
        cell.state = cell(x[len(outputs)], cell.state)
        outputs += [cell.state.sum(1)]
    return torch.stack(outputs)


@into(FORMS, loops=2)
def layers_that_read_the_list_below(cell, x):
    inputs = x
    for _ in range(2):
        h, outputs = x[0], []
        for step in inputs:
            h = cell(step, h)
            outputs.append(h)
        inputs = outputs
    return torch.stack(inputs)


@into(FORMS)
def layers_inside_with_a_list_of_states(cell, x):
    states, outputs = [(x[0], x[0]), (x[1], x[1])], []
    for step in x:
        for layer in range(2):
            h, c = states[layer]
            step = cell(step, h)
            states[layer] = (step, c + step)
        outputs.append(step)
    return torch.stack(outputs), states


@into(FORMS, loops=2)
def time_inside_time(cell, x):
    h, outputs = x[0], []
    for i in range(len(x)):
        for j in range(len(x)):
            h = cell(x[i] * x[j], h)
            outputs.append(h)
    return torch.stack(outputs)


@into(FORMS)
def dicts_and_named_tuples(cell, x):
    kept, state, new = {"h": x[0], "n": 3}, State(x[0], x[0]), {"all": [x[0]]}
    for step in x:
        kept["h"] = cell(step, kept["h"])
        state = State(state.c * kept["h"], state.h + new["all"][0])
        new = {"all": [state.h.tanh()]}
    return kept, state, new


@into(FORMS, is_slow=True)
def state_in_a_closure(cell, x):
    h = x[0]

    def advance(step):
        nonlocal h
        h = cell(step, h)
        return h

    return torch.stack([advance(step) for step in x]), h


@into(FORMS)
def step_and_list_that_closures_see(cell, x):
    states, outputs, inputs = [x[0], x[1]], [], x.unbind()

    def keep(h):
        outputs.append(h)

    for t in range(len(x)):
        states = [cell(inputs[t], h) for h in states]
        keep(states[0] * states[1])
    return torch.stack(outputs)


class Indexed(nn.Module):
    def forward(self, rows, t, outputs):
        outputs.append(rows[t] * t)
        return outputs[-1]


def _sweep(cell, x, steps):
    h, outputs = x[0], [x[0]]
    for t in steps:
        h = cell(cell.indexed(x, t, outputs), h)
    return h, outputs


@into(FORMS)
def range_step_and_list_passed_to_callees(cell, x):
    h, outputs = _sweep(cell, x, steps=range(len(x)))
    return h, torch.stack(outputs)


@into(FORMS)
def state_left_on_the_module(cell, x):
    for step in x:
        cell.h = cell(step, cell.h)
        cell.last_input = step.sum()
    last, cell.h = cell.h, cell.h.detach()
    return last


@into(FORMS)
def states_that_start_as_none_a_number_and_a_row(cell, x):
    h, total, c = None, 0, x[0, :1]
    for step in x:
        h = step.cos() if h is None else cell(step, h)
        total += h.mean()
        c = c * h
    return h, total, c


@into(FORMS)
def updated_in_place(cell, x):
    total, voltage = torch.zeros_like(x[0]), x[0].clone()
    alias, first = total, voltage
    for step in x:
        total += Spike.apply(total - 1) + step
        voltage += step
        voltage = voltage.sin()
    return alias, total, first, voltage


@into(FORMS)
def last_output_is_the_state(cell, x):
    outputs = [x[0]]
    for t in range(1, len(x)):
        outputs.append(cell(x[t], outputs[-1]))
    return torch.stack(outputs)


@into(FORMS)
def written_into_tensors(cell, x):
    h, out, sums, parts = x[0], x.new_empty(3, len(x), 4), x.clone(), torch.zeros_like(x)
    for t in reversed(range(len(x))):
        h = cell(x[t], h)
        out[:, t, :] = h
        sums[t] += h
        parts[t, :, 1] = h[:, 0]
    return out, sums, parts


@into(FORMS)
def written_into_part_of_a_view_that_is_then_scaled(cell, x):
    h, out = x[0], x.new_zeros(3, len(x), 4).transpose(0, 1)
    for t in range(len(x) - 1):
        out[t] = h = cell(x[t], h)
    return out.mul_(2)


@into(FORMS, loops=2)
def running_total_written_into_a_tensor(cell, x):
    total, before, after = torch.zeros_like(x[0]), torch.empty_like(x), torch.empty_like(x)
    for t in range(len(x)):
        after[t], before[t] = x[t], total
        total.add_(x[t])
        after[t] += total
    sums = torch.empty_like(x)
    for t in range(len(x)):
        row = sums[t]
        total.add_(x[t])
        row[:] = total
    return before, after, sums


@into(FORMS)
def step_as_a_value(cell, x):
    h, lengths, count = x[0], len(x) - torch.arange(3), 0
    for t in range(len(x)):
        h = torch.where((t < lengths)[:, None], cell(x[t] * (t / len(x)), h), h)
        h = h * 0.9**t + torch.full((4,), t) + lengths.gt(t).sum() * (t % 2) - count
        count += 2
    return h, count


@into(FORMS, lengths=(5, 9))
def first_and_last_step(cell, x):
    h, outputs = x[0], []
    for t in range(len(x)):
        if t > 0:
            h = cell(x[t - 1], h)
        if t != len(x) - 1:
            h = h * x[t + 1]
        outputs.append(h)
    return torch.stack(outputs)


@into(FORMS, is_slow=True)
def step_in_functions_and_fills(cell, x):
    h = x[0]
    for t in range(len(x)):
        h = cell(x[max(t - 1, 0)], h) / math.sqrt(t + 1) + min(1.0, t / 4) + 1 / (t + 1) ** 2
        h = h + torch.tensor([t] * 4) + h.new_full((4,), fill_value=t)
        h = torch.where(x[t] > 1, t, h).masked_fill(x[t] < -1, t)
    return h


@into(FORMS)
def floats_that_advance_by_a_part_of_the_length(cell, x):
    h, time, discount, interval = x[0], 0.0, 1.0, 1 / len(x)
    for t in range(len(x)):
        h = h + interval * cell(x[t] * discount, h + time) + t * interval
        time += interval
        discount *= 0.9
    return h


@into(FORMS)
def first_step_that_computes_nothing(cell, x):
    h = None
    for step in x:
        h = step if h is None else cell(step, h)
    return h


@into(FORMS, loops=2)
def row_that_the_step_before_wrote(cell, x):
    alpha, returns = torch.zeros_like(x), x.transpose(0, 1).clone()
    for t in range(1, len(x)):
        alpha[t] = cell(x[t], alpha[t - 1].clone())
    for t in reversed(range(len(x) - 1)):
        returns[:, t] += 0.9 * returns[:, t + 1]
    return alpha, returns


@into(FORMS)
def lists_that_are_bound_anew_or_returned(cell, x):
    h, outputs, earlier = x[0], [x[1]], []
    for step in x:
        earlier = [h * 2] + earlier  # noqa: RUF005
        outputs.append(h := cell(step, h))
    return outputs, torch.stack([x[0], *earlier]), h


@into(FORMS, lengths=(7, 11))
def items_and_names_that_are_dropped_afterwards(cell, x):
    outputs = [x[0]]
    for t in range(len(x)):
        outputs.append(cell(x[t], outputs[-1]))
    whole = outputs.copy()
    del outputs[0], t
    ends = outputs.pop(), outputs.pop(0), outputs[-1]
    rest = torch.stack(outputs)
    del outputs
    return ends, rest, torch.stack(whole)


@into(FORMS)
def list_as_the_only_result(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h))
    return outputs


@into(FORMS)
def dropout_and_sampling(cell, x):
    h, chosen = x[0], []
    for step in x:
        h = cell(F.dropout(step, 0.5), h) + torch.randn_like(h)
        chosen.append(torch.multinomial(h.softmax(1), 1))
    return h, torch.cat(chosen, 1), torch.rand(2)


@into(FORMS)
def function_of_a_state_that_needs_no_gradient_at_first(cell, x):
    h = x.new_ones(3, 4)
    for step in x:
        h = Spike.apply(h) * step
    return h


@into(FORMS)
def variables_that_are_used_afterwards(cell, x):
    h = x[0]
    for t, step in enumerate(x):  # noqa: B007
        gate = h.sigmoid()
        h = cell(step, gate)
    return h, gate, step, t


@into(FORMS, is_slow=True)
def in_a_checkpoint(cell, x):
    return checkpoint(lambda x: range_and_append(cell, x)[:2], x, use_reentrant=False)


@into(FORMS, is_slow=True)
def around_a_checkpoint_and_no_grad(cell, x):
    h = x[0]
    for t in range(len(x)):
        with torch.no_grad():
            scale = x[t].abs()
        h = checkpoint(cell, x[t] * scale, h, use_reentrant=False)
    return h


@into(FORMS)
def tuples_that_are_zipped(cell, x):
    h, steps = x[0], []
    for t in range(len(x)):
        h = cell(x[t], h)
        steps.append((h, h.sum(1), x[t]))
    states, sums, _ = zip(*steps)  # noqa: B905
    stacks = tuple(torch.stack(column) for column in zip(*steps, strict=True))
    return stacks, torch.cat(states, 1), sum(sums), len(sums), states[-1] is h


@into(FORMS, loops=3)
def tuples_that_later_loops_read(cell, x):
    h, steps = x[0], []
    for step in x:
        steps.append((h := cell(step, h), step.sin()))
    for t in range(len(steps)):
        h = h / 2 + steps[t][1]
    return torch.stack([a * b for a, b in steps]), h


@into(FORMS, lengths=(7, 11))
def tuples_around_the_scan_and_one_by_one(cell, x):
    h, steps = x[0], [(x[0], x[1, 0])]
    for t in range(len(x)):
        h = cell(x[t], h) if t else -h
        steps.insert(0, (h, h.mean(0)))
    ends = steps[0], steps.pop(), steps.pop(0)
    steps.reverse()
    return ends, steps[2][1], [torch.stack(column) for column in zip(*steps, strict=True)]
