"""Forecasts keep their shape, an overflow gives the far limit, and a prediction is no array."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import rgpr
from tests import cases


def test_a_forecast_of_one_variable_keeps_its_last_axis_and_is_told_from_its_inputs():
    net = nn.Sequential(nn.Flatten(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 6))
    net, x = net.append(nn.Unflatten(1, (6, 1))), torch.randn(1500, 6, 1)
    y = net(x).detach() + 0.1 * torch.randn_like(x)
    train, validation, test = zip(x.chunk(3), y.chunk(3), strict=True)
    model = rgpr.fit(net, train, validation, "regression")
    lower, upper = model.predict(test).interval(0.9)
    assert lower.shape == (500, 6, 1)
    assert ((lower <= test[1]) & (test[1] <= upper)).double().mean() == pytest.approx(0.9, abs=0.04)
    assert len(model.predict(iter(test))) == 1000


def test_several_labels_that_overflow_get_one_half_each():
    net, x = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 5)), torch.randn(200, 6)
    net[0].weight.data *= 100
    model, huge = rgpr.fit(net, None, (x, net(x) > 0), "multilabel"), torch.full((1, 6), 3e38)
    assert not net(huge).isfinite().all()
    assert (
        model.predict(huge).probs.tolist() == model.module()(huge)["probs"].tolist() == [[0.5] * 5]
    )


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_a_prediction_is_not_taken_for_an_array(convert):
    with pytest.raises(TypeError, match=r"probs.*to_frame\(\)"):
        convert(cases.fitted("point").predict(cases.data()[0]))
