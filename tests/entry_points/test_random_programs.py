"""Matmuls, views, writes, reductions, no_grad regions and reuse, in any order."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxcast
from fxcast.runtime import casts
from tests.marks import slow
from tests.programs import assert_same_program, compiled, exported, net, rows, traced

# Every value is 16x16, and every op is smooth, so that rounding cannot flip a gradient.
READS = [
    lambda self, a, b: self.fc(a),
    lambda self, a, b: a @ b / 4,
    lambda self, a, b: torch.addmm(self.fc.bias, a, self.fc.weight.t()),
    lambda self, a, b: a.t(),
    lambda self, a, b: a.unsqueeze(0)[0],
    lambda self, a, b: a.float(),
    lambda self, a, b: a.detach(),
    lambda self, a, b: a.clone(),
    lambda self, a, b: a + b,
    lambda self, a, b: torch.nn.functional.gelu(a),
    lambda self, a, b: torch.cat([a[:8], b[8:]]),
    lambda self, a, b: a.softmax(-1) + b,
    lambda self, a, b: b + a.mean(0),
]
WRITES = [
    lambda self, a, b: a.mul_(0.5),
    lambda self, a, b: a.add_(b.clone()),
    lambda self, a, b: a.neg_(),
    lambda self, a, b: (a[2:9].zero_(), a)[1],
    lambda self, a, b: (a.t()[0].copy_(b[1].clone()), a)[1],
]
recent = st.integers(1, 4)
steps = st.lists(
    st.tuples(
        st.sampled_from([*READS[:3], *READS, *WRITES]), recent, recent, st.integers(0, 7).map(bool)
    ),
    min_size=3,
    max_size=12,
)


def build(program, returned, has_regions):
    def forward(self, x):
        values = [x, self.fc(x)]
        for op, first, second, with_grad in program:
            a, b = values[-min(first, len(values))], values[-min(second, len(values))]
            if with_grad or not has_regions:
                values.append(op(self, a, b))
            else:
                with torch.no_grad():
                    values.append(op(self, a, b))
        return [values[-min(index, len(values))] for index in returned]

    torch.manual_seed(0)
    return net(forward)


def can_train(model):
    """Torch itself refuses a backward through a saved tensor that was then written."""
    try:
        sum(x.sum() for x in model(rows(16))).backward()
    except RuntimeError:
        return False
    model.zero_grad()
    return True


def assert_no_cast_is_redundant(gm, has_writes):
    narrows = [node for node in gm.graph.nodes if node.target is casts.narrow]
    widens = [node for node in gm.graph.nodes if node.target is casts.widen]
    assert all(node.users for node in narrows + widens)
    assert len({node.args[0] for node in widens}) == len(widens)
    if not has_writes:
        assert len({node.args[0] for node in narrows}) == len(narrows)
        assert not {node.args[0] for node in narrows} & {*narrows, *widens}


@pytest.mark.parametrize(("wrap", "examples"), [(traced, 150), (compiled, 40), slow(exported, 15)])
def test_random_program_is_the_float32_program(wrap, examples):
    @settings(max_examples=examples)
    @given(steps, st.lists(recent, min_size=1, max_size=3))
    def check(program, returned):
        torch._dynamo.reset()
        model, args = build(program, returned, has_regions=wrap is compiled), (rows(16),)
        model.requires_grad_(can_train(model))
        report = assert_same_program(model, args, wrap, tolerance=1e-2)
        assert report.half_flops_share == 1
        if wrap is not compiled:
            once = wrap(model, args, weight_cache="off")
            assert_no_cast_is_redundant(once, any(step[0] in WRITES for step in program))
            assert fxcast.transform(once).code == once.code

    check()
