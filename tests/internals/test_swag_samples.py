"""SWAG's samples of the weights."""

import copy

import torch
from torch import nn

import rgpr
from tests import cases
from tests.bases.test_swag import collected


def test_samples_have_the_stated_mean_and_covariance_across_layers():
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).double()
    path = torch.randn(7, 4).double() + 2 * torch.randn(7, 1).double()  # correlated weights
    model = rgpr.SWAG(net, "regression", rank=4, scale=0.3, samples=20_000)
    for weights in path:
        nn.utils.vector_to_parameters(weights.clone(), net.parameters())
        model.collect(net)
    members = model.ready("a test").networks[1:]
    samples = torch.stack([nn.utils.parameters_to_vector(m.parameters()) for m in members])
    deviations = (path - path.cumsum(0) / torch.arange(1, 8)[:, None])[-4:]
    expected = 0.3 * (path.var(dim=0, correction=0).diag() + deviations.T @ deviations / 3)
    assert (samples.T.cov() - expected).abs().max() < 0.04 * expected.max()
    assert (samples.mean(dim=0) - path.mean(dim=0)).abs().max() < 0.04 * expected.max().sqrt()


def test_fit_keeps_collected_snapshots_and_refits_each_samples_statistics():
    (x, y), model = cases.data(), collected()
    model.fit((x, y))
    assert model.snapshots == 8
    outputs = []
    for member in map(copy.deepcopy, model.predictor.networks[1:]):
        torch.optim.swa_utils.update_bn([x], member)
        outputs.append(member.eval()(x).double())
    torch.testing.assert_close(
        model.predict(x).mean, torch.stack(outputs).mean(0), atol=1e-5, rtol=0
    )
