"""ConvGP against GPyTorch's joint posterior."""

import torch

from rgpr.gp import ConvGP
from tests.gp.test_convgp import bars


def test_it_is_the_weighted_sum_of_gpytorchs_joint_posterior_over_the_patches():
    model = ConvGP(inducing_points=12, patch=3).fit(bars(60, 0), epochs=80, lr=0.1)
    x = bars(1, 2)[0]
    patches = [x[0, 0, i : i + 3, j : j + 3].flatten() for i in range(4) for j in range(4)]
    joint = model._gp(torch.stack(patches).double() / model._layout["scale"])
    w, prediction = next(model._parts["sum"].parameters()) / 4, model.predict(x)
    torch.testing.assert_close(prediction.mean[0], joint.mean @ w)
    expected = joint.covariance_matrix @ w @ w
    torch.testing.assert_close(prediction.variance[0], expected, rtol=1e-3, atol=0)
