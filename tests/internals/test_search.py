"""The search among sorted scores that ONNX can do."""

import pytest
import torch

from rgpr.decisions import ranks


@pytest.mark.parametrize("size", [1, 15, 16, 17, 256, 5000])
def test_the_exported_search_is_torchs(size, monkeypatch):
    scores, values = torch.randn(size).round(decimals=1).sort().values, 2 * torch.randn(99)
    values = torch.cat([values, scores[:9], torch.tensor([torch.inf, -torch.inf])])
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    places = ranks.Table(scores, torch.arange(size + 1))
    assert places(values).equal(torch.searchsorted(scores, values))
