import pytest
import torch
from torch import nn

import rgpr
from tests import cases


def test_a_point_estimate_is_the_networks_softmax():
    net, x = cases.network(), cases.data()[0]
    prediction = rgpr.PointEstimate(net).predict(x)
    torch.testing.assert_close(prediction.probs, net(x).double().softmax(dim=1))
    assert not prediction.variance.any()


def test_an_ensemble_is_the_equal_mixture_of_its_members():
    nets, x = [cases.network(seed=seed) for seed in range(3)], cases.data()[0]
    outputs = torch.stack([net(x) for net in nets]).double()
    prediction = rgpr.Ensemble(nets).predict(x)
    torch.testing.assert_close(prediction.probs, outputs.softmax(dim=2).mean(dim=0))
    torch.testing.assert_close(prediction.variance, outputs.var(dim=0, correction=0))


def test_an_ensemble_refuses_what_is_not_a_list_of_like_networks():
    with pytest.raises(TypeError, match="list of networks"):
        rgpr.Ensemble(cases.network())
    with pytest.raises(ValueError, match="3 and 1 outputs"):
        rgpr.Ensemble([cases.network(), cases.network(outputs=1)]).fit(cases.data())


def test_temperature_scaling_recovers_a_planted_temperature():
    logits = 3 * torch.randn(20_000, 4)
    labels = torch.distributions.Categorical(logits=logits / 2.5).sample()
    model = rgpr.TemperatureScaling(nn.Identity()).fit((logits, labels))
    assert model.temperature == pytest.approx(2.5, rel=0.03)
    torch.testing.assert_close(model.predict(logits).mean, logits.double() / model.temperature)


def test_the_temperature_of_faultless_rows_falls_with_their_number_and_never_collapses():
    few, many = (
        rgpr.TemperatureScaling(nn.Identity()).fit(
            (torch.eye(3).repeat(n, 1), torch.arange(3 * n) % 3)
        )
        for n in (1, 300)
    )
    assert 0.05 < many.temperature < 0.2 < 0.7 < few.temperature < 1


class FunctionalDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.2, self.training)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Dropout(0.2), (6,)), (FunctionalDropout(), (6,)), (nn.Dropout2d(0.2), (2, 1, 3))],
)
def test_dropout_has_the_moments_of_bernoulli_masks(layer, shape):
    head, x = nn.Linear(6, 2), torch.randn(3, *shape)
    prediction = rgpr.MCDropout(nn.Sequential(layer, nn.Flatten(), head)).predict(x, samples=5000)
    dropped_together = (head.weight * x.reshape(3, 1, 6)).reshape(3, 2, shape[0], -1).sum(dim=3)
    variance = 0.2 / 0.8 * dropped_together.square().sum(dim=2)
    torch.testing.assert_close(prediction.variance.float(), variance, rtol=0.12, atol=0)
    torch.testing.assert_close(prediction.mean.float(), head(x.flatten(1)), rtol=0, atol=0.03)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Dropout(0.0)])
def test_a_network_without_dropout_is_refused(layer):
    with pytest.raises(ValueError, match="no dropout"):
        rgpr.MCDropout(nn.Sequential(layer, nn.Linear(4, 3))).fit(cases.data())
