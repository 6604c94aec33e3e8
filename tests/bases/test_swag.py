import pytest
import torch
from torch import nn

import rgpr
from tests import cases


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


def test_snapshots_are_spread_over_each_epoch():
    model = rgpr.SWAG(cases.network(), samples=2)
    assert model.fit(cases.data(), 2, snapshots_per_epoch=3, batch_size=10).snapshots == 6


def test_divergence_and_another_architecture_are_named():
    with pytest.raises((FloatingPointError, ValueError), match="lower the learning rate"):
        rgpr.SWAG(cases.network("regression"), "regression").fit(cases.data("regression"), lr=1e6)
    with pytest.raises(ValueError, match="architecture"):
        collected().collect(nn.Linear(2, 2))
