"""Loops over time that cannot become a scan, and other loops that should not."""

import random

import torch

from fxcast.reporting.unrolled import Reason
from tests.capture.loops.helpers import into

MISFITS, OTHERS = [], []


@into(MISFITS, reason=Reason.BRANCH)
def every_third_step(cell, x):
    h = x[0]
    for t in range(len(x)):
        h = cell(x[t], h) if t % 3 else -h
    return h


@into(MISFITS, reason=Reason.INDEX)
def growing_slice(cell, x):
    h = x[0]
    for t in range(len(x)):
        h = cell(x[: t + 1].sum(0), h)
    return h


@into(MISFITS, reason=Reason.STATE)
def growing_state(cell, x):
    h = x[0]
    for step in x:
        h = torch.cat([h, cell(step, h[-3:])])
    return h


@into(MISFITS, reason=Reason.SIDE_EFFECT)
def counter_on_the_module(cell, x):
    h = x[0]
    for step in x:
        h = cell(step, h)
        cell.calls += 1
    return h


@into(MISFITS, reason=Reason.SIDE_EFFECT)
def write_to_a_dict_that_is_read_by_another_name_and_taken_back(cell, x):
    state = alias = {"h": x[0]}
    for step in x:
        old = state["h"]
        state["h"] = cell(step, old)
        new = alias["h"] * 2
        state["h"] = old
        state = alias = {"h": new}
    return state["h"]


@into(MISFITS, reason=Reason.SIDE_EFFECT)
def item_that_is_pushed_read_by_another_name_and_popped(cell, x):
    states = alias = [x[0]]
    for step in x:
        states.append(cell(step, states[0]))
        new = alias[-1] * 2
        states.pop()
        states = alias = [new]
    return states[0]


@into(MISFITS, reason=Reason.SIDE_EFFECT, is_slow=True)
def pythons_random_numbers(cell, x):
    h = x[0]
    for step in x:
        h = cell(step, h) + random.uniform(0, 1)
    return h


@into(MISFITS, reason=Reason.ITERATOR)
def next_of_a_generator(cell, x):
    h, scales = x[0], (0.5 * i for i in (1, 2, 3, 4, 5, 6))
    for step in x:
        h = cell(step, h) * next(scales)
    return h


@into(MISFITS, reason=Reason.EXIT)
def leaves_at_once(cell, x):
    for step in x:
        h = cell(step, step)
        break
    return h


@into(MISFITS, reason=Reason.OUTPUTS)
def older_output(cell, x):
    outputs = [x[0], x[1]]
    for step in x:
        outputs.append(cell(step, outputs[-2]))
    return torch.stack(outputs)


@into(MISFITS, reason=Reason.OUTPUTS)
def list_that_is_emptied_afterwards(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h))
    while outputs:
        h = cell(outputs.pop(), h)
    return h


@into(MISFITS, reason=Reason.OUTPUTS)
def returned_list_of_views(cell, x):
    h, outputs = x[0], []
    for step in x:
        h = cell(step, h)
        outputs.append(step)
    return outputs, h


@into(MISFITS, reason=Reason.OUTPUTS)
def returned_list_of_tuples(cell, x):
    h, steps = x[0], []
    for step in x:
        steps.append((h := cell(step, h), h.sin()))
    return steps


@into(MISFITS, reason=Reason.OUTPUTS)
def asks_whether_the_last_tuple_is_its_state(cell, x):
    state, steps = (x[0], x[1]), []
    for step in x:
        steps.append(state := (cell(step, state[0]), state[1].sin()))
    return state[0] + (steps[-1] is state)


@into(MISFITS, reason=Reason.ALIAS)
def column_that_is_written_before_its_stack(cell, x):
    h, steps = x[0], []
    for step in x:
        steps.append((step.sin(), h := cell(step, h) + 1))
    _, states = zip(*steps, strict=True)
    h.mul_(2)
    return torch.stack(states)


@into(MISFITS, reason=Reason.OUTPUTS)
def columns_of_a_slice(cell, x):
    h, steps = x[0], []
    for step in x:
        steps.append((h := cell(step, h), step))
    states, _ = zip(*steps[1:], strict=True)
    return torch.stack(states)


@into(MISFITS, reason=Reason.KIND_OF_OUTPUT)
def nested_tuples(cell, x):
    h, steps = x[0], []
    for step in x:
        steps.append((h := cell(step, h), (h, step)))
    return torch.stack([h for h, _ in steps])


@into(MISFITS, reason=Reason.OUTER_LIST)
def list_on_the_module(cell, x):
    h = x[0]
    for step in x:
        cell.log.append(h := cell(step, h).detach())
    return h


@into(MISFITS, reason=Reason.TEST)
def counts_down_to_a_false_value(cell, x):
    h, left = x[0], len(x)
    while left:
        left -= 1
        h = cell(x[left], h)
    return h


@into(MISFITS, reason=Reason.WRITE)
def reads_a_row_that_it_wrote_two_steps_ago(cell, x):
    out = x.clone()
    for t in range(2, len(x)):
        out[t] = out[t - 2] / 2 + x[t]
    return out


@into(MISFITS, reason=Reason.WRITE)
def appends_what_it_updates_in_place(cell, x):
    total, outputs = torch.zeros_like(x[0]), []
    for step in x:
        total += step
        outputs.append(total)
    return torch.stack(outputs)


@into(MISFITS, reason=Reason.TRANSFORM)
def descends_an_energy(cell, x):
    h = x[0]
    for step in x:
        h = h + step - torch.func.grad(lambda h: h.sin().sum())(h)
    return h


@into(MISFITS, reason=Reason.PARAMETER)
def learns_as_it_goes(cell, x):
    h = x[0]
    for step in x:
        with torch.no_grad():
            cell.stacked[0] += step.t() @ step / 10
        h = h + step + cell.stacked[0, 0]
    return h


@into(MISFITS, reason=Reason.STATISTICS)
def batch_norm(cell, x):
    h = x[0]
    for step in x:
        h = cell.norm(cell(step, h))
    return h


@into(MISFITS, reason=Reason.ALIAS)
def last_state_written_before_the_stack(cell, x):
    h, outputs = x[0], []
    for step in x:
        h = cell(step, h) + 1
        outputs.append(h)
    h.mul_(2)
    return torch.stack(outputs)


@into(MISFITS, reason=Reason.ALIAS)
def last_state_written_through_its_data(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h) + 1)
    h.data.mul_(2)
    return torch.stack(outputs)


@into(MISFITS, reason=Reason.ALIAS)
def last_state_detached_in_place(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h))
    h.detach_()
    return torch.stack(outputs)


@into(MISFITS, reason=Reason.TENSOR)
def asks_whether_two_outputs_are_one(cell, x):
    h, outputs = x[0], []
    for step in x:
        outputs.append(h := cell(step, h))
    return h + (outputs[0] is outputs[1])


@into(MISFITS, reason=Reason.TENSOR)
def asks_whether_the_state_is_the_first(cell, x):
    h = first = x[0]
    for step in x:
        h = cell(step, h) + (h is first)
    return h


@into(MISFITS, reason=Reason.OWN_TENSOR)
def fills_in_a_copy(cell, x):
    filled = torch.zeros_like(x)
    for t in range(len(x)):
        filled = filled.clone()
        filled[t] = cell(x[t], filled.sum(0))
    return filled


@into(MISFITS, reason=Reason.FLOAT)
def reads_its_last_discount(cell, x):
    h, discount = x.new_zeros(3, 4), 1.0
    for step in x:
        h = discount * cell(step, h)
        discount *= 0.9
    return discount * h


@into(OTHERS)
def layers_by_index(cell, x):
    for i in range(len(cell.layers)):
        x = x if i % 2 else -x
        x = cell.layers[i](x, x)
    return x


@into(OTHERS)
def layers_by_name(cell, x):
    for i in range(5):
        x = getattr(cell.layers, f"{i}")(x, x)
    return x


@into(OTHERS)
def generator_expression(cell, x):
    return sum(x * i for i in range(5))


@into(OTHERS)
def stacked_weights(cell, x):
    for weight in cell.stacked:
        x = (x @ weight).tanh()
    return x


@into(OTHERS)
def a_shared_block(cell, x):
    for _ in range(6):
        x = cell(x, x)
    return x


@into(OTHERS)
def separate_items(cell, x):
    return torch.stack([cell(item, item) for item in x])


@into(OTHERS)
def three_steps(cell, x):
    h = x[0]
    for t in range(3):
        h = cell(x[t], h)
    return h


@into(OTHERS)
def no_tensors(cell, x):
    total = 0
    for i in range(20):
        total += i % 3
    return x * total


@into(OTHERS)
def buffers_of_two_dtypes(cell, x):
    return x + sum([torch.ones(4, dtype=x.dtype if i <= 1 else torch.float32) for i in range(5)])


@into(OTHERS)
def separate_items_of_two_kinds(cell, x):
    out = torch.zeros_like(x)
    for i, item in enumerate(x):
        out[i] = cell(item, item) if i % 2 else -item
    return out


@into(OTHERS)
def a_shared_block_with_a_branch(cell, x):
    i = 0
    while i < 6:
        x = cell(x, x) if i % 2 else x @ cell.stacked[i // 2]
        i += 1
    return x
