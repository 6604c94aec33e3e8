"""The search for the nearest cluster, against one that measures every distance in float64."""

import torch

from rgpr.extension.detectors import Clusters


def test_the_nearest_centre_is_found_far_from_the_origin():
    centres, rows = 3000 + 10 * torch.rand(2, 200, 3)
    found = Clusters(torch.eye(3), centres).distance(rows, None)[:, 0]
    exact = torch.cdist(rows.double(), centres.double()).amin(dim=1)
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=1e-3)
