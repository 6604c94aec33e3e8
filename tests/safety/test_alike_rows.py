"""Rows that are alike fall on one side of every split, so the levels hold for new rows."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from tests.safety.examples import blob_network, blobs, share, trained


def copies(x, y):
    rows = torch.randperm(750) % 150
    return x[rows], y[rows]


def visits(x, y):
    rows = torch.arange(750) // 5
    return x[rows] + 0.05 * torch.randn(750, 100), y[rows]


def shuffled_visits(x, y):
    return DataLoader(TensorDataset(*visits(x, y)), 64, shuffle=True)


@pytest.mark.parametrize("repeated", [copies, visits, shuffled_visits])
def test_few_new_inliers_are_rejected_after_fitting_on_repeated_rows(repeated):
    rejected, caught = [], []
    for seed in range(4):
        y = torch.randint(4, (2200,))
        x = 0.5 * torch.randn(4, 100)[y] + torch.randn(2200, 100)
        network = nn.Sequential(nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 4))
        trained(network, x[:1000], y[:1000])
        model = rgpr.fit(network, validation=repeated(x[1000:], y[1000:]), seed=seed)
        rejected.append(share(model.predict(x[1200:]).p_value <= 0.05))
        caught.append(share(model.predict(4 * torch.randn(300, 100)).p_value <= 0.05))
    assert sum(rejected) / 4 < 0.13
    assert sum(caught) / 4 > 0.8


def test_too_few_distinct_rows_are_refused():
    x, y = blobs(40)
    with pytest.raises(ValueError, match="at least 64 distinct validation rows, and got 40"):
        rgpr.fit(blob_network(), validation=(x.repeat(5, 1), y.repeat(5)))


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_are_sorted_by_class_give_every_side_all_classes(seed):
    (x, y), (new, truth) = blobs(2000, 40), blobs(2000, 40)
    order = y.argsort()
    model = rgpr.fit(blob_network(40), validation=(x[order], y[order]), seed=seed)
    prediction = model.predict(new)
    assert model.base.bias == 0  # which a side that lacks some classes would call for
    assert 0.86 < share(prediction.sets(0.9)[range(2000), truth]) < 0.94
    assert 0.015 < share(prediction.p_value <= 0.05) < 0.085
