import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from torch import nn

import rgpr


def whitened(net, x, likelihood="classification"):
    base = rgpr.PointEstimate(net, likelihood)
    if likelihood == "regression":
        base.fit((x, net(x).detach() + 1))
    return rgpr.RGPR(base, layers=["input"], variance=1.0, taps="whitened").fit(x)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_kernel_sees_channel_statistics_whitened_within_the_predicted_class(likelihood):
    net = nn.Sequential(nn.Flatten(), nn.Linear(18, 3)).double()
    x = torch.randn(500, 2, 3, 3).double() * torch.rand(500, 2, 1, 1) + 100 * torch.eye(3)[0]
    x[..., 0] -= 100
    groups = net(x).argmax(dim=1).numpy() * (likelihood == "classification")
    features = np.hstack([x.numpy().mean(axis=(2, 3)), x.numpy().std(axis=(2, 3))])
    centred = features - np.stack([features[groups == group].mean(axis=0) for group in groups])
    covariance = centred.T @ centred / 500
    z = centred @ np.linalg.inv(sqrtm(covariance + 0.001 * np.trace(covariance) / 4 * np.eye(4)))
    actual = whitened(net, x, likelihood).predict(x).residual_variance
    np.testing.assert_allclose(actual, (np.abs(z) ** 3).mean(axis=1) / 3, rtol=1e-6)


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("kind", ["isotropic", "decaying", "relu"])
def test_with_more_features_than_examples_held_out_inliers_stay_near(kind, classes):
    x = torch.randn(2200, 512)
    if kind == "decaying":
        x = x / torch.arange(1, 513).sqrt()
    if kind == "relu":
        x = (x[:, :64] @ torch.randn(64, 512) / 8 - 0.5).relu()
    model = whitened(nn.Linear(512, classes), x[:200])
    fitted, held_out = (model.predict(part).residual_variance.mean() for part in (x[:200], x[200:]))
    assert held_out <= 2 * fitted


def test_a_class_never_predicted_and_a_constant_channel_do_no_harm():
    net, x = nn.Linear(3, 3), torch.randn(200, 3) * torch.tensor([1, 1, 0])
    net.weight.data, net.bias.data = torch.eye(3), torch.tensor([0, 0, -20.0])
    model = whitened(net, x)
    assert 2 not in model.predict(x).mean.argmax(dim=1)
    new = model.predict(torch.tensor([[0, 0, 21.0], [0, 0, 1e12]]))
    assert new.mean.argmax(dim=1).tolist() == [2, 2]
    assert model.predict(x).residual_variance.max() < new.residual_variance[0] < torch.inf
    assert new.confidence[1] < 1 / 3 + 1e-3
