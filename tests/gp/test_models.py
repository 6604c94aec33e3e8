import gpytorch
import pytest
import torch
from torch import nn

import rgpr
from rgpr import kernels
from rgpr.gp import BNO, GPDNN, SVDKL, SVGP, DSCSKernel
from tests import cases


def exact_gp(kernel, x, y, noise, new):
    gain = kernel(new, x) @ torch.linalg.inv(kernel(x, x) + noise**2 * torch.eye(len(x)))
    return gain @ y, (kernel(new, new) - gain @ kernel(x, new)).diagonal()[:, None]


def curve(rows=14):
    x = torch.linspace(-3, 3, rows).double()[:, None]
    return x, x.sin() + 0.2 * torch.randn_like(x), torch.linspace(-4, 4, 9).double()[:, None] + 0.1


def test_the_dscs_kernel_serves_an_exact_gpytorch_model():
    class Exact(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = DSCSKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    x, y, new = curve()
    model = Exact(x, y[:, 0]).double().eval()
    mean, variance = exact_gp(kernels.dscs, x, y, model.likelihood.noise.sqrt(), new)
    torch.testing.assert_close(model(new).mean, mean[:, 0])
    torch.testing.assert_close(model(new).variance, variance[:, 0])


def test_the_dscs_kernel_takes_batches_and_has_a_cheap_diagonal():
    x1, x2 = torch.randn(2, 5, 3), torch.randn(2, 4, 3)
    torch.testing.assert_close(DSCSKernel()(x1, x2).to_dense()[1], kernels.dscs(x1[1], x2[1]))
    torch.testing.assert_close(DSCSKernel()(x1, diag=True)[1], kernels.dscs_diagonal(x1[1]))


def assert_close_to(prediction, mean, variance):
    torch.testing.assert_close(prediction.mean, mean, atol=0.02, rtol=0)
    torch.testing.assert_close(prediction.variance, variance, atol=0.002, rtol=0.05)


@pytest.fixture
def _every_row(monkeypatch):
    """The exact GP is the limit with an inducing point on each row, and the ELBO's own noise."""
    for module in (rgpr.gp.svgp, rgpr.gp.bno):
        monkeypatch.setattr(module, "groups", lambda rows, _: torch.arange(len(rows))[:, None])
    monkeypatch.setattr(BNO, "_conclude", lambda *_: None)


@pytest.mark.usefixtures("_every_row")
def test_svgp_with_every_row_as_inducing_point_is_the_exact_gp():
    x, y, new = curve()
    model = SVGP("regression").fit((10 * x + 5, 3 * y + 7), epochs=700, lr=0.05)
    scale = model._gp.kernel.outputscale.item() * (3 * y).var(correction=0)
    length = model._gp.kernel.base_kernel.lengthscale.item() * x.std(correction=0)

    def rbf(a, b):
        return scale * (-((a - b.T) / length).square() / 2).exp()

    mean, variance = exact_gp(rbf, x, 3 * (y - y.mean()), model.noise_std, new)
    assert_close_to(model.predict(10 * new + 5), mean + 3 * y.mean() + 7, variance)


@pytest.mark.usefixtures("_every_row")
def test_bno_with_every_row_as_inducing_point_is_the_exact_gp_on_the_residuals():
    (x, y, new), net = curve(), nn.Linear(1, 1).double().requires_grad_(False)
    model = BNO(net, "regression").fit((x, y), epochs=700, lr=0.05)
    scale = model._gp.kernel.outputscale.item() * (y - net(x)).var(correction=0).item()
    unit = x.std(correction=0)
    mean, variance = exact_gp(
        lambda a, b: kernels.dscs(a / unit, b / unit, scale), x, y - net(x), model.noise_std, new
    )
    assert_close_to(model.predict(new), net(new) + mean, variance)


def test_svdkl_mixes_one_exact_sparse_gp_per_feature():
    x = cases.data(seed=1, rows=5)[0]
    model = cases.fitted("svdkl")
    gp, mixing = model._gp, model._parts["mixing"]
    grid, kernel = gp.variational_strategy.inducing_points, gp.kernel
    features = model.mean_network[:-1](x).double()
    positions = ((features - model._layout["centre"]) / model._layout["radius"]).clamp(-1.25, 1.25)
    root = torch.linalg.cholesky(kernel(grid).to_dense() + 1e-6 * torch.eye(8))
    means, variances = [], []
    for j, column in enumerate(positions.T):
        a = torch.linalg.solve(root, kernel(grid, column[:, None]).to_dense())
        spread = gp.posterior.chol_variational_covar[j].tril().T @ a
        means.append(gp.posterior.variational_mean[j] @ a)
        variances.append(kernel.outputscale - a.square().sum(0) + spread.square().sum(0))
    prediction = model.predict(x)
    torch.testing.assert_close(prediction.mean, mixing(torch.stack(means, 1)), atol=1e-5, rtol=0)
    expected = torch.stack(variances, 1) @ mixing.weight.square().T
    torch.testing.assert_close(prediction.variance, expected, rtol=1e-3, atol=0)


def test_svdkl_starts_from_the_network():
    net, (x, y) = cases.network(), cases.data()
    del net[1]  # BatchNorm would move its statistics
    model = SVDKL(net).fit((x, y), epochs=1, lr=1e-9)
    torch.testing.assert_close(model.predict(x).mean.float(), net(x), atol=0.01, rtol=0)


def test_gpdnn_starts_from_the_network_and_learns():
    net, (x, y) = cases.network(), cases.data(seed=1)
    start = GPDNN(net, inducing_points=50).fit(cases.data(), epochs=1, lr=1e-9)
    assert (start.predict(x).mean - net(x)).std() < 0.1 * net(x).std()
    swapped = GPDNN(net).fit((cases.data()[0], 2 - cases.data()[1]), epochs=100, lr=0.1)
    assert rgpr.metrics.accuracy(swapped.predict(x).probs, 2 - y) > 0.85


def test_svgp_learns_to_classify():
    x, y = cases.data(seed=1)
    model = SVGP(inducing_points=10).fit(cases.data(), epochs=150)
    assert rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
    assert rgpr.RGPR(model).fit(x).layers == ["input"]


def test_svgp_refuses_a_network():
    with pytest.raises(TypeError, match="takes no network"):
        SVGP(cases.network())
