import copy

import pytest
import torch
from torch import nn

import rgpr
from tests import cases


def test_samples_have_the_stated_mean_and_covariance_across_layers():
    net = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)).double()
    path = torch.randn(7, 4).double() + 2 * torch.randn(7, 1).double()  # correlated weights
    model = rgpr.SWAG(net, "regression", rank=4, scale=0.3, samples=20_000)
    for weights in path:
        nn.utils.vector_to_parameters(weights.clone(), net.parameters())
        model.collect(net)
    members = model._materialised()[1]
    samples = torch.stack([torch.cat([w.flatten() for w in m.values()]) for m in members])
    deviations = (path - path.cumsum(0) / torch.arange(1, 8)[:, None])[-4:]
    expected = 0.3 * (path.var(dim=0, correction=0).diag() + deviations.T @ deviations / 3)
    assert (samples.T.cov() - expected).abs().max() < 0.04 * expected.max()
    assert (samples.mean(dim=0) - path.mean(dim=0)).abs().max() < 0.04 * expected.max().sqrt()


def collected(steps=8):
    net, (x, y) = cases.network().train(), cases.data()
    model, optimizer = rgpr.SWAG(net, samples=3), torch.optim.SGD(net.parameters(), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        cases.loss(net(x), y).backward()
        optimizer.step()
        model.collect(net)
    return model


def test_it_predicts_after_collecting_from_the_users_loop():
    x, y = cases.data(seed=1)
    prediction = rgpr.RGPR(collected()).fit(cases.data()).predict(x)
    assert rgpr.metrics.accuracy(prediction.probs, y) > 0.85
    with pytest.raises(RuntimeError, match="two snapshots before predict.*has 1"):
        collected(steps=1).predict(x)


def test_fit_keeps_collected_snapshots_and_refits_each_samples_statistics():
    (x, y), model = cases.data(), collected()
    model.fit((x, y))
    assert model.snapshots == 8
    outputs = []
    for weights in model._materialised()[1]:
        member = copy.deepcopy(model.network)
        member.load_state_dict(weights, strict=False)
        torch.optim.swa_utils.update_bn([x], member)
        outputs.append(member.eval()(x).double())
    torch.testing.assert_close(
        model.predict(x).mean, torch.stack(outputs).mean(0), atol=1e-5, rtol=0
    )


def test_snapshots_are_spread_over_each_epoch():
    model = rgpr.SWAG(cases.network(), samples=2)
    assert model.fit(cases.data(), 2, snapshots_per_epoch=3, batch_size=10).snapshots == 6


def test_divergence_and_another_architecture_are_named():
    with pytest.raises((FloatingPointError, ValueError), match="lower the learning rate"):
        rgpr.SWAG(cases.network("regression"), "regression").fit(cases.data("regression"), lr=1e6)
    with pytest.raises(ValueError, match="architecture"):
        collected().collect(nn.Linear(2, 2))
