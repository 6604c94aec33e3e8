"""The GP methods against exact GPs with the same fitted kernels."""

import pytest
import torch
from torch import nn

import rgpr
from rgpr import kernels
from rgpr.gp import BNO, SVGP
from tests import cases
from tests.gp.test_models import assert_close_to, curve, exact_gp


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
