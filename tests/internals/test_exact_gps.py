"""The GP methods against exact GPs with the same fitted kernels."""

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from rgpr import kernels
from rgpr.gp import BNO, SVGP, on_inputs
from tests.gp.test_models import assert_close_to, curve, exact_gp


@pytest.fixture
def _every_row(monkeypatch):
    """The exact GP is the limit with an inducing point on each row, and the ELBO's own noise."""
    monkeypatch.setattr(on_inputs, "groups", lambda rows, _: torch.arange(len(rows))[:, None])
    monkeypatch.setattr(BNO, "_conclude", lambda *_: None)


@pytest.mark.usefixtures("_every_row")
def test_svgp_with_every_row_as_inducing_point_is_the_exact_gp():
    x, y, new = curve()
    model = SVGP("regression").fit((10 * x + 5, 3 * y + 7), epochs=700, lr=0.05)
    scale = softplus(model.predictor.posterior.layer.raw_scale).item() * (3 * y).var(correction=0)
    length = softplus(model.predictor.posterior.layer.raw_lengths).item() * x.std(correction=0)

    def rbf(a, b):
        return scale * (-((a - b.T) / length).square() / 2).exp()

    mean, variance = exact_gp(rbf, x, 3 * (y - y.mean()), model.noise_std, new)
    assert_close_to(model.predict(10 * new + 5), mean + 3 * y.mean() + 7, variance)


@pytest.mark.usefixtures("_every_row")
def test_bno_with_every_row_as_inducing_point_is_the_exact_gp_on_the_residuals():
    (x, y, new), net = curve(), nn.Linear(1, 1).double().requires_grad_(False)
    model = BNO(net, "regression").fit((x, y), epochs=700, lr=0.05)
    scale = (
        softplus(model.predictor.posterior.layer.raw_scale).item()
        * (y - net(x)).var(correction=0).item()
    )
    unit = x.std(correction=0)
    mean, variance = exact_gp(
        lambda a, b: kernels.dscs(a / unit, b / unit, scale), x, y - net(x), model.noise_std, new
    )
    assert_close_to(model.predict(new), net(new) + mean, variance)
