import pytest
import torch

import rgpr
from rgpr.gp import ConvGP
from tests import cases


def bars(rows, seed):
    """A bar at a random place: upright for class 1, and flat for class 0."""
    generator = torch.Generator().manual_seed(seed)
    x, y = 0.1 * torch.rand(rows, 1, 6, 6, generator=generator), torch.arange(rows) % 2
    x[torch.arange(rows), 0, torch.randint(6, (rows,), generator=generator)] = 1
    return torch.where(y[:, None, None, None] == 1, x.mT, x), y


@pytest.fixture(scope="module")
def model():
    return ConvGP(inducing_points=12, patch=3).fit(bars(60, 0), epochs=80, lr=0.1)


def test_it_learns_a_shape_wherever_it_lies(model):
    x, y = bars(100, 1)
    assert rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.95


def test_it_takes_rgpr_and_is_saved(model, tmp_path):
    x, extended = bars(10, 1)[0], rgpr.RGPR(model).fit(bars(60, 0))
    assert (extended.predict(1e12 * x).probs - 1 / 2).abs().max() < 1e-3
    extended.save(tmp_path / "model")
    cases.assert_same(rgpr.load(tmp_path / "model").predict(x), extended.predict(x))


def test_a_far_image_leaves_the_others_in_its_batch_alone(model):
    x = bars(3, 1)[0]
    together = model.predict(torch.cat([x, 1e30 * x]))
    torch.testing.assert_close(together.probs[:3], model.predict(x).probs)


def test_it_refuses_tables():
    with pytest.raises(ValueError, match="For tables use SVGP"):
        ConvGP().fit(cases.data())
