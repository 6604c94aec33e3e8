"""Small trained networks, and every base method on them."""

import copy
import functools

import torch
from torch import nn

import rgpr
from rgpr_lab.networks.training import seeded


def data(likelihood="classification", rows=96, outputs=3, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % max(2, outputs)
    x = 0.7 * torch.randn(rows, 4, generator=generator) + 2 * torch.eye(4)[labels]
    noisy = x[:, :outputs].sin() + 0.1 * torch.randn(rows, outputs, generator=generator)
    return x.to(dtype), labels if likelihood == "classification" else noisy.to(dtype)


def network(likelihood="classification", outputs=3, seed=0, dtype=torch.float32):
    return copy.deepcopy(_trained(likelihood, outputs, seed)).to(dtype)


@functools.cache
def _trained(likelihood, outputs, seed):
    x, y = data(likelihood, outputs=outputs)
    with seeded(seed), torch.inference_mode(False), torch.enable_grad():
        net = nn.Sequential(
            *(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.05)),
            *(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, outputs)),
        )
        optimizer = torch.optim.Adam(net.parameters(), 0.02, weight_decay=0.02)
        for _ in range(60):
            optimizer.zero_grad()
            loss(net(x.clone()), y.clone()).backward()
            optimizer.step()
    optimizer.zero_grad()
    return net.eval()


def loss(outputs, targets):
    if targets.is_floating_point():
        return nn.functional.mse_loss(outputs, targets)
    if outputs.shape[1] == 1:
        return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.to(outputs))
    return nn.functional.cross_entropy(outputs, targets)


def _members(net):
    other = copy.deepcopy(net)
    with torch.no_grad():
        list(other.parameters())[-1].add_(0.1)
        next(other.parameters()).mul_(1.05)
    return [net, other]


def networks(name, net=None, likelihood="classification"):
    """Those that `rgpr.load` needs for this base method."""
    net = network(likelihood) if net is None else net
    if name == "ensemble":
        return _members(net)
    return [] if name == "svgp" else [net]


_BRIEF = {"epochs": 3, "batch_size": 32}
BASES = {  # name: (constructor, options of fit)
    "point": (rgpr.PointEstimate, {}),
    "temperature": (lambda net, _: rgpr.TemperatureScaling(net), {}),
    "kron": (rgpr.LastLayerLaplace, {}),
    "full": (functools.partial(rgpr.LastLayerLaplace, structure="full"), {}),
    "diag": (functools.partial(rgpr.LastLayerLaplace, structure="diag"), {}),
    "linearized": (functools.partial(rgpr.KroneckerLaplace, prior_precision=50.0), {}),
    "sampled": (lambda net, kind: rgpr.KroneckerLaplace(net, kind, 500.0, "sampled"), {}),
    "swag": (functools.partial(rgpr.SWAG, samples=4), _BRIEF),
    "ensemble": (lambda net, kind: rgpr.Ensemble(_members(net), kind), {}),
    "dropout": (rgpr.MCDropout, {}),
    "svdkl": (functools.partial(rgpr.gp.SVDKL, grid_size=8), _BRIEF),
    "bno": (functools.partial(rgpr.gp.BNO, inducing_points=5), _BRIEF),
    "rio": (functools.partial(rgpr.gp.BNO, kernel="rio", inducing_points=5), _BRIEF),
    "svgp": (lambda _, kind: rgpr.gp.SVGP(kind, inducing_points=5), _BRIEF),
    "gpdnn": (functools.partial(rgpr.gp.GPDNN, inducing_points=20), _BRIEF),
}
WITH_NETWORK = [name for name in BASES if name != "svgp"]
REGRESSORS = [name for name in BASES if name != "temperature"]
EVERY = [(name, "classification") for name in BASES] + [(n, "regression") for n in REGRESSORS]


def unfitted(name, net=None, likelihood="classification"):
    return BASES[name][0](network(likelihood) if net is None else net, likelihood)


def fitted(name, net=None, likelihood="classification", train=None):
    train = data(likelihood) if train is None else train
    return unfitted(name, net, likelihood).fit(train, **BASES[name][1])


def extended(name, net=None, likelihood="classification", train=None, **options):
    train = data(likelihood) if train is None else train
    return rgpr.RGPR(fitted(name, net, likelihood, train), **options).fit(train)


def assert_same(first, second, tolerance=0.0):
    for name in ("mean", "variance", "residual_variance", "probs", "noise_std"):
        assert hasattr(first, name) == hasattr(second, name)
        if hasattr(first, name):
            actual, expected = getattr(first, name), getattr(second, name)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
