import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from tests.programs import (
    EVERY_TRACER,
    HALVES,
    assert_same_program,
    compiled,
    dtypes,
    error,
    exported,
    net,
    report_of,
    rows,
    traced,
)

every_tracer = pytest.mark.parametrize("wrap", EVERY_TRACER)


@every_tracer
@pytest.mark.parametrize("dtype", HALVES)
def test_each_list_does_its_job(wrap, dtype):
    def forward(self, x):
        h = self.fc(F.gelu(self.fc(x)).view(2, 2, 16))
        return self.fc(torch.cat([h, h])).softmax(-1), torch.cat([h, x.view(2, 2, 16)]).sin()

    tolerance = 8 * torch.finfo(dtype).eps
    report = assert_same_program(net(forward), (rows(),), wrap, tolerance, dtype=dtype)
    half = str(dtype).removeprefix("torch.")
    assert dtypes(report, "linear") == [half] * 3
    assert dtypes(report, "gelu") == [half]
    assert dtypes(report, "cat") == [half, "float32"]
    assert dtypes(report, "softmax") == dtypes(report, "sin") == ["float32"]


@every_tracer
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("product", [torch.matmul, lambda a, b: torch.bmm(a[None], b[None])[0]])
def test_a_half_op_rounds_its_operands_and_its_result(wrap, dtype, product):
    x, y = torch.randint(-2000, 2000, (2, 16, 16)) / 1024
    model = net(lambda self, x, y: product(x, y))
    expected = (x.to(dtype).double() @ y.to(dtype).double()).to(dtype).float()
    actual = wrap(model, (x, y), dtype=dtype)(x, y)
    assert torch.equal(actual, actual.to(dtype).float())
    assert (actual != expected).float().mean() < 0.02


@every_tracer
def test_overflow_shows_on_any_cpu(wrap):
    x = torch.full((2, 16), 100.0)
    assert wrap(net(lambda self, x: x @ x.T), (x,))(x).isinf().all()


@every_tracer
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64, *HALVES])
def test_other_dtypes_are_never_cast(wrap, dtype):
    x = (rows() * 10).to(dtype)
    model = net(lambda self, x: (x @ x.T).t() @ x)
    assert torch.equal(wrap(model, (x,))(x), model(x))


@every_tracer
def test_model_in_half_stays_in_its_own_half(wrap):
    model = net(lambda self, x: self.fc(self.fc(x).relu()).softmax(-1)).bfloat16()
    assert_same_program(model, (rows().bfloat16(),), wrap, tolerance=2e-2)


def large_fill(self, x):
    return self.fc(self.fc(x).masked_fill(x > 0, -1e9).softmax(-1))


def large_fill_into_a_product(self, x):
    return self.fc(self.fc(x).masked_fill(x > 0, 1e6).t().t())


def large_fill_through_two_products(self, x):
    return self.fc(self.fc(self.fc(x).masked_fill(x > 0, 1e7)) + x)


def large_fill_through_attention(self, x):
    h = self.fc(x)[None]
    return self.fc(F.scaled_dot_product_attention(h, h, h.masked_fill(x > 0, 1e7)))


def tiny_clamp(self, x):
    return self.fc(self.fc(x).relu().clamp(min=1e-12).sign())


def tiny_scale(self, x):
    return F.linear(self.fc(x) * 1e-9, self.fc.weight) * 1e9


def large_buffer(self, x):
    return self.fc(x) @ self.huge


def square_of_a_few_hundred(self, x):
    h = self.fc(x * 400)
    return self.fc(h / (h * h).mean(-1, keepdim=True).sqrt())


def probability_near_one(self, x):
    p = torch.sigmoid(self.fc(x) + self.fc(x * 0 + 3).abs() + self.fc(x * 0 + 3).abs()).view(4, 16)
    return self.fc(p), torch.log1p(-p.clamp(max=1 - 1e-6))


def mask_added_by_the_product(self, x):
    h = self.fc(x)[None]
    mask = torch.where(x[None, :, :4] > 9, x[None, :, :4], self.huge[None, :4, :4].abs() * -1e9)
    return torch.baddbmm(mask, h, h.transpose(1, 2)).softmax(-1)


@every_tracer
@pytest.mark.parametrize(
    "forward",
    [
        *(large_fill, large_fill_into_a_product, large_fill_through_two_products),
        *(large_fill_through_attention, tiny_clamp, tiny_scale, large_buffer),
        *(square_of_a_few_hundred, probability_near_one, mask_added_by_the_product),
    ],
)
def test_values_outside_half_range_stay_in_float32(forward, wrap):
    model = net(forward, huge=rows(16) * 1e6)
    report = assert_same_program(model, (rows(),), wrap, gradients=False)
    assert dtypes(report, "linear")[0] == "float16"


@every_tracer
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, -torch.inf, -1e4])
def test_attention_mask_keeps_its_meaning(wrap, dtype, fill):
    def forward(self, x, mask):
        h = self.fc(x).view(1, 2, 4, 8)
        return F.scaled_dot_product_attention(h, h, h, attn_mask=mask)

    args = (rows() * 2, torch.full((4, 4), fill).triu())
    tolerance = 4 * torch.finfo(dtype).eps
    report = assert_same_program(net(forward), args, wrap, tolerance, False, dtype=dtype)
    assert report.half_flops_share == 1


@every_tracer
def test_position_table_stays_in_float32(wrap):
    def forward(self, x, positions):
        angles = positions.type_as(x)[:, None] @ self.frequencies[None]
        return self.fc(x) * angles.sin()

    model = net(forward, frequencies=torch.rand(16))
    report = assert_same_program(model, (rows(), torch.arange(5001, 5005)), wrap)
    assert dtypes(report, "matmul") == ["float32"]


@every_tracer
@pytest.mark.parametrize(("inputs", "dtype"), [(3, "float32"), (4, "float16")])
def test_fourier_features_of_a_few_coordinates_stay_in_float32(wrap, inputs, dtype):
    frequencies = nn.Parameter(torch.randn(inputs, 16))
    model = net(lambda self, x: (6 * x @ self.frequencies).sin(), frequencies=frequencies)
    (wrapped := wrap(model, (x := torch.rand(4, inputs),)))(x)
    assert dtypes(report_of(wrapped), "matmul") == [dtype]


@pytest.mark.parametrize("wrap", [compiled, exported])
def test_disabled_autocast_region_is_float32(wrap):
    def forward(self, x):
        h = self.fc(x)
        with torch.autocast("cpu", enabled=False):
            h = self.fc(h * 1000) @ (h.T * 1000)
        return h, self.fc(x)

    report = assert_same_program(net(forward), (rows(),), wrap, gradients=False)
    assert sorted(dtypes(report, "linear")) == ["float16", "float16", "float32"]


@every_tracer
def test_explicit_dtype_wins_over_the_whitelist(wrap):
    model = net(lambda self, x: (x.softmax(-1), x.softmax(-1, dtype=torch.float32)))
    report = assert_same_program(model, (rows(),), wrap, whitelist=["softmax"])
    assert dtypes(report, "softmax") == ["float16", "float32"]


@every_tracer
def test_policy_moves_ops_between_lists(wrap):
    model = net(lambda self, x: self.norm(self.fc(x)).cos(), norm=nn.LayerNorm(16))
    fields = {"blacklist": [nn.Linear], "whitelist": [F.layer_norm, "cos"]}
    report = assert_same_program(model, (rows(),), wrap, 1e-2, **fields)
    assert [(row.op, row.dtype) for row in report.rows] == [
        ("linear", "float32"),
        ("layer_norm", "float16"),
        ("cos", "float16"),
    ]


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_repeated_rows_sum_their_gradient_in_float32(wrap):
    model = net(lambda self, x, index: (self.fc(x)[index] @ self.eye).sum(), eye=torch.eye(16))
    wrapped = wrap(model, dtype=torch.bfloat16)
    wrapped(rows(), torch.zeros(1024, dtype=torch.long)).backward()
    assert model.fc.bias.grad.eq(1024).all()
    assert report_of(wrapped).half_flops_share == 1


@every_tracer
@pytest.mark.parametrize("prepare", [lambda x: x * 6e4 / 65535.0, lambda x: x + 1e-9 * x.cos()])
def test_harmless_constant_leaves_a_residual_stream_in_half(wrap, prepare):
    def forward(self, x):
        x = prepare(x)
        return self.fc(x + self.fc(x))

    assert assert_same_program(net(forward), (rows(),), wrap).half_flops_share == 1


@every_tracer
def test_large_alpha_keeps_its_product_in_float32(wrap):
    model = net(lambda self, x: torch.addmm(x, x, self.fc.weight, alpha=1e6))
    assert dtypes(assert_same_program(model, (rows(),), wrap), "addmm") == ["float32"]


def test_number_that_changes_between_calls_may_leave_half_range():
    model = net(lambda self, x, top: self.fc(self.fc(x).masked_fill(x > 9, top).clamp(max=top)))
    wrapped, x = compiled(model), rows()
    for top in (1.0, 2.0, 1e9):
        torch.testing.assert_close(wrapped(x, top), model(x, top), atol=3e-3, rtol=0)


def test_a_large_attribute_is_seen_from_a_function_around_its_model():
    model, x = net(large_buffer), rows()
    model.huge = rows(16) * 1e6
    assert error(compiled(lambda x: model(x))(x), model(x)) < 1e-3
    assert error(compiled(lambda given, x: given(x))(model, x), model(x)) < 1e-3


def test_an_activation_that_a_module_has_kept_is_no_constant():
    model = net(large_buffer)
    model.features = rows()
    compiled(lambda: model.features @ model.features.T)()
    assert fxcast.report().half_flops_share == 1


def test_type_as_takes_no_range_from_its_argument():
    def forward(self, x):
        scores = (x @ x.T).masked_fill(x[:, :4] > 1, -1e9)
        return scores.softmax(-1).type_as(scores) @ x

    assert assert_same_program(net(forward), (rows(),), traced).half_flops_share == 1


def scores_with_a_mask(self, x):
    return torch.baddbmm(x[None, :, :4], x[None], x.T[None]).softmax(-1)


def three_steps(self, x):
    return self.part(x, self.part(x, self.part(x)))


@every_tracer
@pytest.mark.parametrize(
    ("op", "forward", "part"),
    [
        ("baddbmm", scores_with_a_mask, nn.Identity()),
        (nn.GRUCell, three_steps, nn.GRUCell(16, 16)),
        (nn.RNNCell, three_steps, nn.RNNCell(16, 16, nonlinearity="relu")),
        ("RNN", lambda self, x: self.part(x)[0], nn.RNN(16, 16, nonlinearity="relu")),
    ],
)
def test_blacklist_holds_for_an_op_that_a_pass_rewrites(wrap, op, forward, part):
    model = net(forward, part=part)
    assert assert_same_program(model, (rows(),), wrap, 1e-5, blacklist=[op]).half_flops_share == 0


@pytest.mark.parametrize("wrap", [compiled, traced])
def test_blacklist_holds_for_the_parts_of_attention(wrap):
    model = net(lambda self, x: self.part(x, x, x)[0], part=nn.MultiheadAttention(16, 2))
    ops = [F.multi_head_attention_forward]
    assert assert_same_program(model, (rows(),), wrap, 1e-5, blacklist=ops).half_flops_share == 0


@every_tracer
def test_scaled_sum_is_float32(wrap):
    model = net(lambda self, x: self.fc(torch.add(self.fc(x), self.fc(x), alpha=1000)))
    assert dtypes(assert_same_program(model, (rows(),), wrap), "add") == ["float32"]


@every_tracer
@pytest.mark.parametrize("write", [lambda h, x: h.masked_fill_(x > 0, 0), lambda h, x: h.tril_()])
def test_write_keeps_the_layout_of_its_target(wrap, write):
    def forward(self, x):
        return write(self.conv(x), x).permute(0, 2, 3, 1).view(-1, 4)

    x = torch.randn(2, 4, 5, 5).to(memory_format=torch.channels_last)
    assert_same_program(net(forward, conv=nn.Conv2d(4, 4, 1)), (x,), wrap)


@every_tracer
def test_bias_overflows_as_it_would_on_a_gpu(wrap):
    model, x = net(lambda self, x: self.fc(x)), torch.ones(2, 16)
    nn.init.constant_(model.fc.weight, -4e3)
    nn.init.constant_(model.fc.bias, 7e4)
    assert wrap(model, (x,))(x).isinf().all()


@every_tracer
def test_a_returned_view_of_a_half_operand_keeps_its_alias(wrap):
    def forward(self, x):
        hidden = self.fc(x).relu()
        view = hidden.view(2, 2, 16)
        return hidden, view, self.fc(view)

    assert_same_program(net(forward), (rows(),), wrap, gradients=False)
