"""Products that stay float32 for what consumes them, and near misses that do not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxcast
from fxcast.analysis.sensitivity import Use
from tests.marks import slow
from tests.programs import (
    assert_same_program,
    compiled,
    exported,
    net,
    report_of,
    rows,
    traced,
)


def sample(self, grid):
    return F.grid_sample(self.image, grid, align_corners=False)


def stored(self, x):
    grid = torch.zeros_like(x)
    grid[:, :].copy_(self.fc(x))
    return sample(self, grid.view(1, 4, 8, 2))


def gram_distances(self, x):
    gram = x @ x.t()
    return gram.diagonal()[:, None] - 2 * gram


def layer_norm(y):
    centred = y - y.mean(-1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)


def rms_norm(y):
    return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + 1e-5)


def sum_to_one(y):
    return y / y.sum(-1, keepdim=True)


SENSITIVE = {
    Use.RANGE: [
        lambda self, x: self.fc(x).clamp(min=1e-10).log(),
        lambda self, x: 10 * torch.log10(self.fc(x).abs().t() + 1e-6),
        lambda self, x: self.fc(x).relu().mean(-1).log1p(),
        lambda self, x: self.fc(x).clamp(1e-10, 1e10).log(),
        lambda self, x: (self.fc(x) ** 2 + self.fc(-x) ** 2).sqrt(),
        lambda self, x: self.fc(x).abs() ** 0.3,
        lambda self, x: self.fc(x).abs() ** self.filters[0, 0],
        lambda self, x: torch.hstack([self.fc(x).cpu(), x]).ravel().fmax(self.eye[0, 0]).log(),
        lambda self, x: F.binary_cross_entropy(x.sigmoid() @ x[0].softmax(0), self.eye[0]),
        lambda self, x: F.kl_div(x[:, :3], x[:, :8].exp() @ self.filters, reduction="sum"),
        lambda self, x: F.poisson_nll_loss(self.fc(x).abs(), x.abs(), log_input=False),
        lambda self, x: 1 / self.fc(x),
        lambda self, x: F.conv1d(x[:, None], self.basis).pow(2).sum(1).log(),
        lambda self, x: F.conv1d(x[:, None], self.basis).norm(dim=1).log(),
        lambda self, x: torch.complex(x @ self.fc.weight, x).abs().log(),
        lambda self, x: x / (self.fc(x) + 9),
        lambda self, x: sum_to_one((x[:, :8] - 20).exp() @ self.filters),
        lambda self, x: sum_to_one((x[:, :8].exp() @ self.filters) * x[:, :3].exp()),
        lambda self, x: (F.conv1d(x[:, None], self.basis).square().mT @ self.filters).log(),
    ],
    Use.COORDINATES: [
        lambda self, x: sample(self, self.fc(x).tanh().view(1, 4, 8, 2)),
        lambda self, x: sample(self, F.affine_grid(self.fc(x)[:2, :3][None], [1, 1, 4, 4], False)),
        lambda self, x: sample(self, F.normalize(self.fc(x)).asin().view(1, 4, 8, 2) % 1),
        stored,
    ],
    Use.FACTORISATION: [
        lambda self, x: torch.linalg.cholesky(x @ x.t() + self.eye),
        lambda self, x: torch.linalg.solve(self.eye, self.fc(x)),
        lambda self, x: self.fc(x)[:, :4].inverse(),
        lambda self, x: torch.block_diag(self.fc(x)[:, :4].adjoint(), self.eye).matrix_power(-1),
        lambda self, x: torch.linalg.svdvals(self.fc(x).exp()),
    ],
    Use.FORMULA: [
        lambda self, x: torch.linalg.inv(x[:, :4] + 9 * self.eye) @ x,
        lambda self, x: torch.linalg.eigvalsh(self.fc.weight @ x.t().mm(x) @ self.fc.weight.t()),
        lambda self, x: torch.linalg.matrix_power(x[:, :4] + 9 * self.eye, -1) @ x,
        lambda self, x: x @ x.t() - (v := torch.linalg.solve(self.eye + 1, x)) @ v.t(),
    ],
    Use.DISTANCE: [
        lambda self, x: (x**2).sum(1, keepdim=True) - 2 * x @ self.fc.weight.t(),
        lambda self, x: -2 * F.linear(x, self.fc.weight) + self.fc.weight.norm(dim=1).square(),
        lambda self, x: torch.addmm((x * x).sum(1, keepdim=True), x, self.fc.weight, alpha=-2),
        lambda self, x: torch.einsum("ij,ij->i", x, x)[:, None] - x @ x.t(),
        lambda self, x: F.linear(x, -2 * self.fc.weight, self.fc.weight.square().sum(1)),
        lambda self, x: torch.addmm(mat1=x, mat2=x.t(), input=torch.mul(x, other=x).sum(1)),
        lambda self, x: (0.5 * x**2).sum(1) - x @ x.t(),
        lambda self, x: torch.einsum("ij->i", x**2) - x @ x.t(),
        lambda self, x: torch.cat([x, n := (x**2).sum(1, True)], 1) @ torch.cat([n, x], 1).t(),
        gram_distances,
        lambda self, x: (
            F.conv1d(x[:, None] ** 2, self.basis) - F.conv1d(x[:, None], self.basis) ** 2
        ),
    ],
}
HARMLESS = [
    lambda self, x: (torch.linalg.solve(self.eye, x) + x) @ self.wide @ self.wide.t(),
    lambda self, x: self.fc(torch.linalg.solve(self.eye, x)),
    lambda self, x: torch.linalg.solve(self.eye, x).relu() @ self.fc.weight,
    lambda self, x: torch.linalg.solve(self.eye, x) + x @ self.fc.weight,
    lambda self, x: x @ torch.linalg.qr(self.fc.weight).Q,
    lambda self, x: layer_norm(x + self.fc(x)),
    lambda self, x: rms_norm(x + self.fc(x)),
    lambda self, x: ((y := self.fc(x)) - 1) * ((y - 1) * (y - 1)).mean(-1, keepdim=True).rsqrt(),
    lambda self, x: ((y := self.fc(x)) - y.min()) / (y.max() - y.min()),
    lambda self, x: (y := self.fc(x)) / (1 + y.abs()),
    lambda self, x: layer_norm(x[:, :8] @ self.filters),
    lambda self, x: sum_to_one(self.fc(x).abs()),
    lambda self, x: sum_to_one(self.fc(x).relu() + 1),
    lambda self, x: sum_to_one((y := x.sigmoid()[None]) @ y.mT),
    lambda self, x: x / self.fc(x).norm(dim=-1, keepdim=True),
    lambda self, x: self.fc(x).norm(dim=-1).log(),
    lambda self, x: self.fc(x).softmax(-1).log(),
    lambda self, x: self.fc(x).sigmoid().log(),
    lambda self, x: F.binary_cross_entropy(self.fc(x).sigmoid(), x.sigmoid()),
    lambda self, x: F.kl_div(self.fc(x).log_softmax(1), self.fc(-x).softmax(1), reduction="sum"),
    lambda self, x: F.poisson_nll_loss(self.fc(x), x.abs()),
    lambda self, x: 2 ** self.fc(x),
    lambda self, x: self.fc(x).exp().sum(-1).log(),
    lambda self, x: self.fc(x).clamp(0.1, 10).log(),
    lambda self, x: self.fc(x) / x.abs().sqrt(),
    lambda self, x: ((self.fc(x) - x) ** 2).mean().sqrt(),
    lambda self, x: ((self.fc(x) - x) ** 2 + 1e-6).sqrt().mean(),
    lambda self, x: self.fc(x).mean() + self.fc.weight.square().sum(),
    lambda self, x: F.grid_sample(self.fc(x)[None, None], x.view(1, 4, 8, 2), align_corners=False),
]


def program(forward):
    image, basis, filters = torch.randn(1, 1, 64, 64), torch.randn(8, 1, 4), torch.rand(8, 3)
    wide = nn.Parameter(torch.randn(16, 300))
    return net(forward, image=image, basis=basis, filters=filters, eye=torch.eye(4), wide=wide)


def products(report):
    return [row for row in report.rows if row.flops != 0]


@pytest.mark.parametrize("wrap", [compiled, traced, slow(exported)])
@pytest.mark.parametrize(
    ("use", "forward"), [(use, x) for use in SENSITIVE for x in SENSITIVE[use]]
)
def test_a_sensitive_product_is_float32(use, forward, wrap):
    report = assert_same_program(program(forward), [rows()], wrap, tolerance=1e-5)
    assert use.value in {row.reason for row in products(report)}


@pytest.mark.parametrize("wrap", [compiled, traced, slow(exported)])
@pytest.mark.parametrize("forward", HARMLESS)
def test_norms_softmax_and_losses_leave_a_product_in_half(forward, wrap):
    x = rows()
    wrapped = wrap(program(forward), [x])
    wrapped(x)
    assert report_of(wrapped).half_flops_share == 1


def test_a_scalar_tensor_may_scale_the_sums_of_squares():
    def forward(self, x):
        return self.gain * x.square().sum(1) - 2 * self.gain * (x @ x.t())

    assert_same_program(net(forward, gain=torch.tensor(0.5)), [rows()], compiled, tolerance=1e-5)


def test_the_layers_before_a_sensitive_product_stay_half():
    def forward(self, x):
        h = self.fc(x)
        return torch.linalg.cholesky(h @ h.t() + 1e-3 * torch.eye(32)), self.head(h).abs().log()

    wrapped = compiled(net(forward, head=nn.Linear(16, 4)))
    assert all(x.isfinite().all() for x in wrapped(rows(32)))
    assert [x.dtype for x in products(report_of(wrapped))] == ["float16", "float32", "float32"]


def kalman_filter(self, measurements):
    mean, covariance, means = torch.zeros(4, 1), 1e3 * torch.eye(4), []
    for measured in measurements:
        mean = self.move @ mean
        covariance = self.move @ covariance @ self.move.T + 0.01 * torch.eye(4)
        spread = self.see @ covariance @ self.see.T + self.noise
        gain = covariance @ self.see.T @ torch.linalg.inv(spread)
        mean = mean + gain @ (measured[:, None] - self.see @ mean)
        covariance = (torch.eye(4) - gain @ self.see) @ covariance
        means.append(mean)
    return torch.stack(means), covariance


@pytest.mark.parametrize("steps", [1, 3, 30])
def test_a_kalman_filter_with_learnt_matrices_is_float32(steps):
    matrices = {"move": torch.eye(4) + torch.ones(2).diag(2) / 10, "see": torch.eye(2, 4)}
    parameters = {name: nn.Parameter(x) for name, x in matrices.items()}
    model = net(kalman_filter, noise=nn.Parameter(torch.eye(2) / 2), **parameters)
    measurements = torch.randn(steps, 2) + torch.arange(steps)[:, None]
    torch.testing.assert_close(
        compiled(model)(measurements), model(measurements), atol=1e-3, rtol=1e-4
    )
    assert fxcast.report().half_flops_share == 0


def test_the_users_rule_wins():
    wrapped = compiled(program(SENSITIVE[Use.RANGE][0]), half_modules="fc")
    wrapped(rows())
    assert report_of(wrapped).half_flops_share == 1


@pytest.mark.parametrize("volume", [0.95, 1e-4])
def test_log_mel_is_accurate_at_any_volume(volume):
    filters = (1 - (torch.arange(513.0)[:, None] / 16 - torch.arange(32)).abs()).relu()

    def log_mel(wave):
        spectrum = torch.stft(wave, 1024, 256, window=torch.hann_window(1024), return_complex=True)
        return ((spectrum.abs() ** 2).mT @ filters).clamp(min=1e-10).log()

    wave = volume * (torch.sin(torch.arange(4096) * 0.3) + 0.01 * torch.randn(4096))
    torch.testing.assert_close(compiled(log_mel)(wave), log_mel(wave))
