"""Every prediction can be matched with its row."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Sampler, TensorDataset

import rgpr
from tests.safety.examples import blob_network, blobs


@pytest.fixture
def model():
    return rgpr.fit(blob_network(), blobs(200), blobs(200))


def frame(rows):
    table = pd.DataFrame(blobs(rows)[0].numpy(), columns=[*"abcdef"])
    return table.set_axis(pd.Index([f"id{row}" for row in range(rows)], name="id")).sort_values("a")


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table,
        lambda table: (table, torch.zeros(len(table)).long()),
        lambda table: {"x": table},
        lambda table: iter([table[:7], table[7:]]),
    ],
    ids=["frame", "pair", "dict", "chunks"],
)
def test_a_frame_joins_back_on_its_index(form, model):
    table = frame(300)
    joined = table.sort_index().join(model.predict(form(table)).to_frame())
    expected = model.predict(table.sort_index().to_numpy()).novelty
    assert joined.novelty.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


def test_some_rows_of_a_prediction_keep_their_index(model):
    table = frame(20)
    prediction = model.predict(table)
    chosen = prediction.labels > 2
    assert prediction[chosen].to_frame().index.equals(table.index[chosen.numpy()])
    assert model.predict(table[:0]).to_frame().index.equals(table.index[:0])
    assert model.predict(table.to_numpy()).to_frame().index.equals(pd.RangeIndex(20))


def test_each_step_of_a_forecast_has_its_rows_index():
    network = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6), nn.Unflatten(1, (3, 2)))
    x = blobs(200)[0]
    model = rgpr.fit(network, None, (x, network(x).detach() + torch.randn(200, 3, 2)), "regression")
    table = frame(4)
    index = model.predict(table).to_frame().index
    assert index.names == ["id", "position_0"]
    assert index.tolist() == [(name, step) for name in table.index for step in range(3)]


class Backwards(Sampler):
    def __iter__(self):
        return iter(range(99, -1, -1))


@pytest.mark.parametrize("sampler", ["distributed", "backwards"])
def test_a_sampler_that_shuffles_alike_each_time_is_undone(sampler, model):
    data = TensorDataset(*blobs(100))
    sampler = Backwards() if sampler == "backwards" else DistributedSampler(data, 1, 0)
    found = model.predict(DataLoader(data, 32, sampler=sampler))
    torch.testing.assert_close(found.mean, model.predict(data).mean, atol=1e-5, rtol=0)


def test_one_processs_share_of_the_rows_is_predicted_only_if_it_is_in_order(model):
    data = TensorDataset(*blobs(100))
    found = model.predict(DataLoader(data, 32, sampler=DistributedSampler(data, 2, 1, False)))
    torch.testing.assert_close(found.mean, model.predict(data).mean[1::2], atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="shuffles, and draws only some"):
        model.predict(DataLoader(data, 32, sampler=DistributedSampler(data, 2, 1)))
