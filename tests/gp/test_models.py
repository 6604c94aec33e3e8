import gpytorch
import pytest
import torch

import rgpr
from rgpr import kernels
from rgpr.gp import GPDNN, SVDKL, SVGP, DSCSKernel
from tests import cases


def exact_gp(kernel, x, y, noise, new):
    gain = kernel(new, x) @ torch.linalg.inv(kernel(x, x) + noise**2 * torch.eye(len(x)))
    return gain @ y, (kernel(new, new) - gain @ kernel(x, new)).diagonal()[:, None]


def curve(rows=14):
    x = torch.linspace(-3, 3, rows).double()[:, None]
    return x, x.sin() + 0.2 * torch.randn_like(x), torch.linspace(-4, 4, 9).double()[:, None] + 0.1


def test_the_dscs_kernel_serves_an_exact_gpytorch_model():
    class Exact(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = DSCSKernel()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    x, y, new = curve()
    model = Exact(x, y[:, 0]).double().eval()
    mean, variance = exact_gp(kernels.dscs, x, y, model.likelihood.noise.sqrt(), new)
    torch.testing.assert_close(model(new).mean, mean[:, 0])
    torch.testing.assert_close(model(new).variance, variance[:, 0])


def test_the_dscs_kernel_takes_batches_and_has_a_cheap_diagonal():
    x1, x2 = torch.randn(2, 5, 3), torch.randn(2, 4, 3)
    torch.testing.assert_close(DSCSKernel()(x1, x2).to_dense()[1], kernels.dscs(x1[1], x2[1]))
    torch.testing.assert_close(DSCSKernel()(x1, diag=True)[1], kernels.dscs_diagonal(x1[1]))


def assert_close_to(prediction, mean, variance):
    torch.testing.assert_close(prediction.mean, mean, atol=0.02, rtol=0)
    torch.testing.assert_close(prediction.variance, variance, atol=0.002, rtol=0.05)


def test_svdkl_starts_from_the_network():
    net, (x, y) = cases.network(), cases.data()
    del net[1]  # BatchNorm would move its statistics
    model = SVDKL(net).fit((x, y), epochs=1, lr=1e-9)
    torch.testing.assert_close(model.predict(x).mean.float(), net(x), atol=0.01, rtol=0)


def test_gpdnn_starts_from_the_network_and_learns():
    net, (x, y) = cases.network(), cases.data(seed=1)
    start = GPDNN(net, inducing_points=50).fit(cases.data(), epochs=1, lr=1e-9)
    assert (start.predict(x).mean - net(x)).std() < 0.1 * net(x).std()
    swapped = GPDNN(net).fit((cases.data()[0], 2 - cases.data()[1]), epochs=100, lr=0.1)
    assert rgpr.metrics.accuracy(swapped.predict(x).probs, 2 - y) > 0.85


def test_svgp_learns_to_classify():
    x, y = cases.data(seed=1)
    model = SVGP(inducing_points=10).fit(cases.data(), epochs=150)
    assert rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
    assert rgpr.RGPR(model).fit(x).layers == ["input"]


def test_svgp_refuses_a_network():
    with pytest.raises(TypeError, match="takes no network"):
        SVGP(cases.network())
