"""Our layer of variational GPs against GPyTorch's, given the same parameters."""

import gpytorch
import torch

from rgpr.gp import ConvGP
from tests import cases
from tests.gp.test_convgp import bars


class Theirs(gpytorch.models.ApproximateGP):
    def __init__(self, layer):
        size, points = layer.mean.shape
        values = gpytorch.variational.CholeskyVariationalDistribution(points, torch.Size([size]))
        super().__init__(gpytorch.variational.VariationalStrategy(self, layer.inducing, values))
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.double().requires_grad_(False).eval()
        self.variational_strategy.variational_params_initialized.fill_(1)
        values.variational_mean.copy_(layer.mean)
        values.chol_variational_covar.copy_(layer.root)
        self.kernel.raw_outputscale.copy_(layer.raw_scale)
        self.kernel.base_kernel.raw_lengthscale.copy_(layer.raw_lengths)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def test_convgp_is_the_weighted_sum_of_the_joint_posterior_over_the_patches():
    model = ConvGP(inducing_points=12, patch=3).fit(bars(60, 0), epochs=80, lr=0.1)
    ours, x = model.predictor.posterior, bars(1, 2)[0]
    patches = [x[0, 0, i : i + 3, j : j + 3].flatten() for i in range(4) for j in range(4)]
    theirs = Theirs(ours.layer)
    joint = theirs(torch.stack(patches).double() / ours.scale)
    w, prediction = ours.weights / 4, model.predict(x)
    torch.testing.assert_close(prediction.mean[0], joint.mean @ w)
    expected = joint.covariance_matrix @ w @ w
    torch.testing.assert_close(prediction.variance[0], expected, rtol=1e-3, atol=0)
    divergence = theirs.variational_strategy.kl_divergence().sum()
    torch.testing.assert_close(ours.layer.divergence(), divergence)


def test_svdkl_mixes_one_sparse_gp_per_feature():
    model, x = cases.fitted("svdkl"), cases.data(seed=1, rows=5)[0]
    ours = model.predictor.posterior
    features = model.mean_network[:-1](x).detach().double()
    points = ((features - ours.centre) / ours.radius).clamp(-1.25, 1.25)
    latent, prediction = Theirs(ours.layer)(points.T[..., None]), model.predict(x)
    mean = latent.mean.T @ ours.weight.T + ours.offset
    torch.testing.assert_close(prediction.mean, mean, atol=1e-5, rtol=0)
    variance = latent.variance.T @ ours.weight.square().T
    torch.testing.assert_close(prediction.variance, variance, rtol=1e-3, atol=0)
