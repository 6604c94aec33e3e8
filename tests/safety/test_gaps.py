"""A network gets NaN only where the user's rows have it."""

import pytest
import torch
from torch import nn

import rgpr
from tests.safety.examples import blob_network, blobs


class FillsFirstColumn(nn.Module):
    def forward(self, x):
        return torch.cat([x[:, :1].nan_to_num(0), x[:, 1:]], dim=1)


def test_fitting_on_whole_rows_shows_the_network_no_nan():
    gaps, network = [], blob_network()
    network.register_forward_pre_hook(lambda _, inputs: gaps.append(bool(inputs[0].isnan().any())))
    rgpr.fit(network, blobs(100), blobs(100)).predict(blobs(9)[0])
    assert gaps
    assert not any(gaps)


def test_a_gap_is_taken_in_just_those_columns_that_the_network_fills(tmp_path):
    network = nn.Sequential(FillsFirstColumn(), blob_network())
    rgpr.fit(network, blobs(100), blobs(100)).save(tmp_path / "model")
    model, x = rgpr.load(tmp_path / "model", network), blobs(9)[0]
    x[2, 0] = torch.nan
    assert model.predict(x).novelty.equal(model.predict(x.nan_to_num(0)).novelty)
    x[5, 3] = torch.nan
    with pytest.raises(ValueError, match="NaN or inf in rows 2, 5"):
        model.predict(x)
