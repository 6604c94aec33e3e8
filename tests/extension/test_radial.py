"""Radial taps, and the certificate."""

import numpy as np
import pytest
import torch
from torch import nn

import rgpr
from tests import cases
from tests.extension.test_fitting import KINDS, bent, splits


def test_the_residual_is_the_formula_worked_out_with_numpy():
    net, (train, validation, (x, _)) = cases.network(dtype=torch.float64), splits(rows=2000)
    model = rgpr.RGPR(rgpr.PointEstimate(net), ["features"], taps="radial")
    model.fit(train).tune(validation)

    @torch.no_grad()
    def read(rows):
        h = net[:-1](rows.double())
        return h.numpy(), nn.functional.normalize(h).numpy(), net[-1](h).argmax(dim=1).numpy()

    h, unit, predicted = read(train[0])
    centres = np.stack([unit[predicted == c].mean(axis=0) for c in range(3)])
    scatter = np.cov((unit - centres[predicted]).T, bias=True)
    precision = np.linalg.inv(scatter + 0.001 * np.trace(scatter) / 6 * np.eye(6))

    def direction(rows):
        _, unit, predicted = read(rows)
        return np.sqrt(np.einsum("ni,ij,nj->n", *(r := unit - centres[predicted], precision, r)))

    def size(values):
        return np.linalg.norm(
            (values - h.mean(0)) / np.sqrt(h.var(0) + h.var(0).mean() / 100), axis=1
        )

    x = torch.cat([x, 30 * x])
    median, upper = np.quantile(direction(validation[0]), [0.5, 0.84], method="nearest")
    z, far = (direction(x) - median) / (upper - median), size(read(x)[0]) / size(h).max()
    expected = model.variance * z.clip(0) ** 3 / 3 + 1e6 * (far - 2).clip(0) ** 3 / 3
    found = model.predict(x)
    np.testing.assert_allclose(found.by_tap["features"], z, atol=1e-6)
    np.testing.assert_allclose(found.residual_variance, expected, rtol=1e-5, atol=1e-9)
    assert 0.45 < (found.residual_variance[:2000] == 0).double().mean() < 0.55


@pytest.mark.parametrize(("name", "kind"), cases.EVERY)
def test_radial_taps_take_every_base_and_far_inputs_are_the_most_novel(name, kind, tmp_path):
    _, validation, (x, _) = splits(kind)
    model = cases.extended(name, None, kind, taps="radial").tune(validation)
    near = model.calibrate(cases.data(kind, seed=5)).predict(x)
    for scale in (1e3, 1e12, 1e36):
        far = model.predict(scale * x[:9])
        assert far.novelty.min() > near.novelty.max()
        assert (far.p_value == 1 / 97).all()
        assert (far.confidence < 0.34).all() if kind == KINDS[0] else (far.std > 100).all()
    model.save(tmp_path / "model")
    loaded = rgpr.load(tmp_path / "model", cases.networks(name, None, kind)).predict(x)
    cases.assert_same(loaded, near)
    assert loaded.p_value.equal(near.p_value)


def test_a_regressions_error_bar_rises_without_a_jump_whatever_the_unit():
    train, validation, (x, _) = splits("regression")
    ray, net = torch.linspace(0, 30, 600)[:, None] * x[:1], cases.network("regression")
    std = rgpr.fit(net, train, validation, "regression").predict(ray).std
    assert (std[1:] / std[:-1])[60:].max() < 1.2
    assert (std[-1] > 30 * std[20]).all()
    unit = torch.tensor([1e-4, 1, 1e4])
    with torch.no_grad():
        net[-1].weight.T.mul_(unit)
        net[-1].bias *= unit
    scaled = rgpr.fit(net, *((x, y * unit) for x, y in (train, validation)), "regression")
    torch.testing.assert_close(scaled.predict(ray).std / unit, std, rtol=0.02, atol=0)


@pytest.mark.parametrize("shape", [(4,), (2, 6, 6), (2048,), (1024, 2, 2)])  # wide rows are sampled
def test_distance_is_1_at_the_farthest_training_input_even_in_sorted_data(shape):
    x = 7 + torch.randn(3000, *shape) + torch.linspace(0, 3, 3000).view(-1, *[1] * len(shape))
    net = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 5), nn.ReLU(), nn.Linear(5, 3))
    model = rgpr.RGPR(rgpr.PointEstimate(net), taps="radial").fit(x)
    axes = [0, *range(2, x.ndim)]
    standard = (x - x.mean(axes, keepdim=True)) / x.std(axes, keepdim=True)
    expected = standard.flatten(1).norm(dim=1).double()
    torch.testing.assert_close(model.distance(x), expected / expected.max(), rtol=0.02, atol=0)


class Adversarial(nn.Module):
    """A backbone that gives whatever features the attacker has put in the input's last columns."""

    def __init__(self, outputs):
        super().__init__()
        self.head = nn.Linear(3, outputs)
        self.head.weight.data *= 20

    def forward(self, x):
        return self.head(x[:, 1:] / (1 + 1e-3 * x[:, :1].abs()))


@pytest.mark.parametrize("base", [rgpr.PointEstimate, rgpr.LastLayerLaplace])
@pytest.mark.parametrize("outputs", [1, 3, 10])
@pytest.mark.parametrize("build", [Adversarial, lambda outputs: nn.Linear(4, outputs)])
def test_no_gradient_attack_passes_the_radius_and_the_bound_is_not_idle(build, outputs, base):
    net, x, classes = build(outputs), torch.randn(500, 4), max(2, outputs)
    fitted = base(net).fit((x, torch.randint(classes, (500,))))
    model = rgpr.RGPR(fitted, variance=0.0, taps="radial").fit(x)
    module, centre = model.module(), x.mean(dim=0)
    unit = (
        x.std(dim=0, correction=0) * ((x - centre) / x.std(dim=0, correction=0)).norm(dim=1).max()
    )
    for excess in (0.2, 0.05, 0.01):
        radius = model.radius(1 / classes + excess)
        way, more = torch.randn(200, 4).requires_grad_(), torch.zeros(200, 1).requires_grad_()
        optimizer, best = torch.optim.Adam([way, more], 0.05), 0
        for _ in range(80):
            attack = centre + unit * nn.functional.normalize(way) * (radius + more.square())
            confidence = module(attack)["probs"].amax(dim=1)
            best = max(best, confidence.max().item())
            optimizer.zero_grad()
            confidence.sum().neg().backward()
            optimizer.step()
        assert model.distance(attack.detach()).min() > 0.9999 * radius
        assert excess / 20 < best - 1 / classes <= excess


def test_what_cannot_be_certified_says_why():
    train, validation, _ = splits()
    tokens = nn.Sequential(nn.EmbeddingBag(9, 5), nn.ReLU(), nn.Linear(5, 3))
    point = cases.fitted("point")
    refusals = {
        "taps='radial'": cases.extended("kron"),
        "use rgpr.fit": point,
        "Ensemble cannot be certified": cases.extended("ensemble", taps="radial"),
        "no confidence": cases.extended("kron", None, "regression", taps="radial"),
        "end in an nn.Linear": rgpr.fit(bent("classification"), train, validation),
        "include that layer's input": rgpr.RGPR(point, ["input"], taps="radial").fit(train),
        "leaves 'input' out": rgpr.RGPR(point, ["features"], taps="radial").fit(train),
        "token ids": rgpr.RGPR(rgpr.PointEstimate(tokens), taps="radial").fit(
            torch.randint(9, (50, 4))
        ),
    }
    for message, model in refusals.items():
        with pytest.raises((TypeError, ValueError), match=message):
            model.radius(0.5)
    with pytest.raises(ValueError, match="above 1/C = 0.3333"):
        cases.extended("kron", taps="radial").radius(0.3)


def test_mistakes_are_named():
    train, validation, _ = splits()
    model = cases.extended("kron", taps="radial")
    with pytest.raises(ValueError, match="use no outliers"):
        model.tune(validation, outliers=train[0])
    with pytest.raises(ValueError, match="share one σ²"):
        model.variance = [1.0, 2.0, 3.0]
    with pytest.raises(ValueError, match="at least 24 validation rows, and got 23"):
        rgpr.fit(cases.network(), train, tuple(part[:23] for part in validation))
    with pytest.raises(ValueError, match=r"train, validation\).*validation=data"):
        rgpr.fit(cases.network(), train)
