"""Writes and aliases survive the casts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.programs import (
    EVERY_TRACER,
    assert_same_program,
    compiled,
    dtypes,
    exported,
    functionalized,
    net,
    rows,
    traced,
)


def write_through_a_view(self, x):
    h = self.fc(x)
    h.t()[3:9].mul_(-2)
    return self.fc(h)


def write_to_the_base_of_an_earlier_view(self, x):
    h = self.fc(x)
    view = h.unsqueeze(0)
    h.relu_()
    return self.fc(view)


def write_ends_the_shared_cast(self, x):
    h = x * 2
    first = self.fc(h.detach()).detach()
    h.view(-1).narrow(0, 0, 20).zero_()
    return first, self.fc(h)


def write_through_a_cast_that_does_nothing(self, x):
    h = self.fc(x)
    h.to(torch.float32).contiguous().add_(1)
    return self.fc(h)


def write_by_the_inplace_option(self, x):
    h = self.fc(x)
    row = h[0]
    F.leaky_relu(h, 0.3, True)
    return self.fc(row)


def write_to_an_argument(self, x):
    x.add_(self.fc(x).detach(), alpha=1e-4)
    return self.fc(x).detach()


def write_to_a_buffer(self, x):
    self.total.add_(self.fc(x).detach().sum(0), alpha=1e-5)
    return self.fc(x), x * 0 + self.total - 1


def write_of_a_large_value(self, x):
    return self.fc(x).add_(x * 30000.0 * 30000.0)


def write_by_out(self, x):
    out = torch.empty_like(x)
    torch.tanh(self.fc(x).detach(), out=out)
    return self.fc(out)


def write_whose_result_is_unused(self, x):
    h = self.fc(x)
    before = h * 1
    h.clamp_(min=-0.2)
    return before, self.fc(h)


def outputs_alias_each_other(self, x):
    h = self.fc(x)
    part = h[1:].t()
    return h, part, self.fc(part.t()), x[0]


WRITES = [value for name, value in list(globals().items()) if name.startswith(("write", "outputs"))]


@pytest.mark.parametrize("wrap", [*EVERY_TRACER, functionalized])
@pytest.mark.parametrize("forward", WRITES)
def test_writes_land_where_they_did(forward, wrap):
    model = net(forward, total=torch.ones(16))
    model.requires_grad_(forward is not write_to_an_argument)
    report = assert_same_program(model, (rows(),), wrap)
    assert set(dtypes(report, "linear")) == {"float16"}


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_dropout_in_eval_is_an_alias(wrap):
    def forward(self, x):
        h = self.fc(x)
        F.dropout(h, 0.5, False).neg_()
        return self.fc(h)

    assert_same_program(net(forward), (rows(),), wrap)


@pytest.mark.parametrize("wrap", [compiled, exported, functionalized])
def test_weight_written_between_uses_is_cast_again(wrap):
    def forward(self, x):
        before = self.fc(x)
        self.fc.weight.detach()[:8] = 0.25
        return before, self.fc(x)

    assert_same_program(net(forward).requires_grad_(False), (rows(),), wrap)


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_embedding_with_max_norm_writes_a_tied_weight(wrap):
    def forward(self, x, ids):
        return self.fc(x), self.embed(ids), self.fc(x)

    model = net(forward, embed=nn.Embedding(16, 16, max_norm=0.1)).requires_grad_(False)
    model.embed.weight = model.fc.weight
    assert_same_program(model, (rows(), torch.arange(16)), wrap)


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_arguments_may_overlap_in_a_later_call(wrap):
    def forward(self, x, y):
        before = self.fc(x)
        y.mul_(2)
        return self.fc(x) - before

    model = net(forward).requires_grad_(False)
    wrapped, x = wrap(model), rows()
    wrapped(rows(), rows())
    expected = x @ model.fc.weight.T
    torch.testing.assert_close(wrapped(x, x[:]), expected, atol=1e-2, rtol=0)


def halve(tensor):
    tensor.mul_(0.5)


torch.fx.wrap("halve")


def test_unknown_function_may_write_its_argument():
    def forward(self, x):
        h = self.fc(x)
        before = self.fc(h)
        halve(h)
        return before, self.fc(h)

    assert_same_program(net(forward), (rows(),), traced, gradients=False)


@torch.library.custom_op("fxcast_tests::linear", mutates_args=["target"])
def negate(source: torch.Tensor, target: torch.Tensor) -> None:
    assert source.dtype == target.dtype == torch.float32
    target.copy_(-source)


def test_custom_op_gets_float32_and_its_schema_says_what_it_writes():
    def forward(self, x):
        h = self.fc(x)
        before = self.fc(h)
        negate(before, h)
        return self.fc(h)

    assert_same_program(net(forward).requires_grad_(False), (rows(),))


@pytest.mark.parametrize("wrap", EVERY_TRACER)
def test_residual_block_with_writes_runs_in_half_and_updates_its_statistics(wrap):
    def forward(self, x):
        skip = self.act(self.norm(self.fc(x)))
        h = self.norm(self.fc(skip))
        h += skip
        return self.fc(self.act(h))

    model = net(forward, norm=nn.BatchNorm1d(16), act=nn.SiLU(inplace=True))
    report = assert_same_program(model, (rows(32),), wrap, gradients=False)
    assert {*dtypes(report, "batch_norm"), *dtypes(report, "silu")} == {"float16"}
