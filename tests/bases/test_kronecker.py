import laplace
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from tests import cases


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(self.layer(x).relu_()) + x


BODIES = {  # a first layer, and the shape of its input
    "linear": (lambda: nn.Linear(4, 5), (4,)),
    "linear over tokens": (lambda: nn.Linear(4, 2), (3, 4)),
    "reused": (Twice, (4,)),
    "conv": (lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1), (2, 5, 6)),
    "many positions": (lambda: nn.Conv2d(1, 2, 2), (1, 7, 7)),
    "grouped": (lambda: nn.Conv2d(4, 6, (2, 3), groups=2, bias=False), (4, 4, 4)),
    "grouped to one position": (lambda: nn.Conv2d(4, 4, 3, groups=4), (4, 3, 3)),
    "1-D": (lambda: nn.Conv1d(2, 3, 3, dilation=2, padding="same", padding_mode="reflect"), (2, 7)),
    "3-D": (lambda: nn.Conv3d(1, 2, 2), (1, 3, 3, 3)),
}


def problem(body, likelihood="classification", outputs=3, rows=30):
    make, shape = BODIES[body]
    layer, x = make().double(), torch.randn(rows, *shape).double()
    head = nn.Linear(layer(x)[0].numel(), outputs).double()
    net = nn.Sequential(layer, nn.ReLU(inplace=True), nn.Flatten(), head)
    f = net(x).detach()
    return net, (x, f.argmax(dim=1) if likelihood == "classification" else f + torch.randn_like(f))


@pytest.mark.parametrize("body", ["linear", "conv", "many positions"])
def test_ggn_variance_matches_laplace_torch(body):
    net, (x, y) = problem(body)
    net[1].inplace = False  # which laplace-torch cannot take
    ours = rgpr.KroneckerLaplace(net, prior_precision=30.0, curvature="ggn").fit((x, y))
    theirs = laplace.Laplace(net, "classification", "all", "kron", prior_precision=30.0)
    theirs.fit(DataLoader(TensorDataset(x, y), 10))
    expected = theirs._glm_predictive_distribution(x)[1].diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(ours.predict(x).variance, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_sampled_fisher_estimates_the_ggn(likelihood):
    net, train = problem("conv", likelihood, rows=6000)
    fisher, ggn = (
        rgpr.KroneckerLaplace(net, likelihood, 30.0, curvature=kind)
        .fit(train)
        .predict(train[0][:20])
        for kind in ("fisher", "ggn")
    )
    assert not torch.equal(fisher.variance, ggn.variance)
    torch.testing.assert_close(fisher.variance, ggn.variance, rtol=0.08, atol=0)


@pytest.mark.parametrize("body", ["conv", "grouped"])
def test_small_weight_samples_have_the_linearised_variance(body):
    net, (x, y) = problem(body, "regression")
    train = x, net(x).detach() + 1e-3 * torch.randn_like(y)  # little noise, so much curvature
    sampled, linearised = (
        rgpr.KroneckerLaplace(net, "regression", 1e6, kind).fit(train).predict(x[:4], samples=3000)
        for kind in ("sampled", "linearized")
    )
    torch.testing.assert_close(sampled.variance, linearised.variance, rtol=0.12, atol=0)


def test_other_layers_keep_their_values_and_are_listed():
    model = cases.fitted("linearized")
    assert (model.layers, model.fixed_layers) == (["0", "4", "6"], ["1"])


def test_a_layer_too_wide_to_decompose_is_left_out_with_a_warning():
    net = nn.Sequential(nn.Linear(9000, 2), nn.ReLU(), nn.Linear(2, 1))
    with pytest.warns(UserWarning, match="leaves 0 at the trained values"):
        model = rgpr.KroneckerLaplace(net, "regression").fit((torch.randn(4, 9000), torch.ones(4)))
    assert (model.layers, model.fixed_layers) == (["2"], ["0"])


def test_the_sampled_predictive_is_usable_with_its_default_prior_and_not_with_the_evidences():
    x, y = cases.data(seed=1)
    default, evidence = (
        rgpr.KroneckerLaplace(cases.network(), "classification", prior, "sampled").fit(cases.data())
        for prior in (None, "evidence")
    )
    plain = rgpr.metrics.nll(cases.network()(x).detach().softmax(dim=1), y)
    assert rgpr.metrics.nll(default.predict(x).probs, y) < plain + 0.03
    assert rgpr.metrics.nll(evidence.predict(x).probs, y) > plain + 0.1
