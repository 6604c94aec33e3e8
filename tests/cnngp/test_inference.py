import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import rgpr
from rgpr import cnngp
from tests import cases


def by_hand(keep):
    """Φ = max(0, x / 2) for one input, and two logits that are (Φ, 0) on average."""
    features = partial(cnngp.RandomFeatures, variance=0.5, lengthscale=2.0)
    head = cnngp.GPHead(1, 2, 1, keep=keep, features=features)
    head.layers[0][0].weight.fill_(1.0)
    head.layers[0][1].layer.weight.data = torch.tensor([[1.0], [0.0]])
    return head, torch.tensor([[2 * math.log(3)], [-1.0]]), torch.tensor([0, 1])


def test_the_elbo_without_dropout_worked_by_hand():
    head, x, y = by_hand(keep=1.0)
    expected = 10 / 2 * (math.log(3 / 4) + math.log(1 / 2)) - 1 / 2
    assert cnngp.elbo(head, x, y, total=10, samples=3).item() == pytest.approx(expected)


def test_the_elbo_with_dropout_worked_by_hand():
    # M = 2. Kept, the first image's logits are (2·log 3, 0); dropped, they are equal.
    head, x, y = by_hand(keep=0.5)
    first = (math.log(9 / 10) + math.log(1 / 2)) / 2
    expected = 10 / 2 * (first + math.log(1 / 2)) - 0.5 / 2 * 2**2
    assert cnngp.elbo(head, x, y, 10, samples=4000).item() == pytest.approx(expected, abs=0.08)


def test_the_kl_terms_of_omega_diagonals_and_filters():
    dense = cnngp.RandomFeatures(2, 1, lengthscale=[1.0, 3.0], omega="variational", keep=0.25)
    m = dense.weight[0] / dense.lengthscale / 0.25  # the poster's variational parameters of Ω
    torch.testing.assert_close(dense.kl(), 0.25 / 2 * (1 * m[0] ** 2 + 9 * m[1] ** 2))
    sorf = cnngp.SORF(2, 1, diagonals="dropout", keep=0.25)
    torch.testing.assert_close(sorf.kl(), 0.25 / 2 * (sorf.offsets / 0.25).square().sum() / 0.01)
    first, second = nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3)
    filters = first.weight.square().sum() / 2 + 0.25 / 2 * (second.weight / 0.25).square().sum()
    whole = nn.Sequential(cnngp.with_dropout(nn.Sequential(first, second), 0.25), dense, sorf)
    torch.testing.assert_close(cnngp.kl_divergence(whole), filters + dense.kl() + sorf.kl())


def test_with_dropout_spares_the_pixels_and_the_users_backbone():
    backbone = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Sequential(nn.ReLU(), nn.Conv2d(2, 2, 3)))
    before, x = repr(backbone), torch.randn(2, 1, 8, 8)
    wrapped = cnngp.with_dropout(backbone, 0.75)
    assert [m.p for m in wrapped.modules() if isinstance(m, nn.Dropout)] == [0, 0.25]
    assert repr(backbone) == before
    assert not set(wrapped.parameters()) & set(backbone.parameters())
    torch.testing.assert_close(wrapped.eval()(x), backbone(x))


def test_every_layer_of_a_deep_head_sees_the_features():
    head = cnngp.GPHead(7, 3, 16, depth=3, width=5).eval()
    assert [layer[0].in_features for layer in head.layers] == [7, 12, 12]
    head.layers[1][1].layer.weight.data.zero_()  # cuts the path through the earlier layers
    outputs = head(torch.randn(2, 7))
    assert not torch.allclose(outputs[0], outputs[1])


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "features",
    [partial(cnngp.RandomFeatures, omega="variational"), partial(cnngp.SORF, diagonals="dropout")],
)
def test_a_trained_model_classifies_takes_rgpr_and_is_saved(features, depth, tmp_path):
    def build():
        backbone = cnngp.with_dropout(nn.Sequential(nn.Linear(4, 32), nn.ReLU()))
        return nn.Sequential(backbone, cnngp.GPHead(32, 3, 64, depth=depth, features=features))

    network, train, (x, y) = build(), cases.data(), cases.data(seed=1)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(80):
        optimizer.zero_grad()
        (-cnngp.elbo(network, *train, total=96) / 96).backward()
        optimizer.step()
    base = rgpr.MCDropout(network)
    model = rgpr.RGPR(base).fit(train)
    assert rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
    assert base.predict(1e15 * x).confidence.mean() > 0.7
    assert (model.predict(1e15 * x).probs - 1 / 3).abs().max() < 1e-3
    cases.assert_same(model.predict(x), model.predict(x, batch_size=7), 1e-5)

    model.save(tmp_path / "model")
    fresh = build()
    fresh.load_state_dict(copy.deepcopy(network.state_dict()))
    cases.assert_same(rgpr.load(tmp_path / "model", fresh).predict(x), model.predict(x))


@pytest.mark.parametrize(
    "wrong", [{"depth": 0}, {"width": -1}, {"keep": 0.0}, {"keep": 2}, {"num_features": 0}]
)
def test_a_bad_head_is_refused_when_built(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        cnngp.GPHead(4, 3, **wrong)


def test_mistakes_in_a_training_loop_are_named():
    head, x, y = by_hand(keep=0.5)
    with pytest.raises(ValueError, match="total must be an integer of at least 2"):
        cnngp.elbo(head, x, y, total=1)
    with pytest.raises(ValueError, match="one label per input"):
        cnngp.elbo(head, x, y[:1], 10)
    with pytest.raises(ValueError, match="no variational weights"):
        cnngp.elbo(nn.Linear(1, 2), x, y, 10)
    with pytest.raises(ValueError, match=r"call network.train\(\)"):
        cnngp.elbo(head.eval(), x, y, 10)
