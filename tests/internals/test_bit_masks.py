"""Dropout masks from random bits."""

import pytest
import torch

from rgpr.cnngp import masks


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("p", [0.5, 0.1, 0.9])
def test_masks_drop_the_right_share_independently_and_keep_the_mean(p, layout):
    torch.manual_seed(0)
    x = torch.ones(40_000, 3, 2, 5).contiguous(memory_format=layout)
    dropped = masks.dropout(x, p, training=True)
    assert dropped.stride() == x.stride()
    assert (dropped == 0).double().mean() == pytest.approx(p, rel=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert (dropped.flatten(1).T.corrcoef() - torch.eye(30)).abs().max() < 0.07
    assert masks.dropout(x, p, training=False).equal(x)


def test_a_tiny_rate_is_not_rounded():
    torch.manual_seed(0)
    dropped = masks.dropout(torch.ones(1_000_000), 0.0004, training=True)
    assert (dropped == 0).sum() == pytest.approx(400, abs=80)
