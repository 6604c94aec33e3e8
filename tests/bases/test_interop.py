import laplace
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr_lab.networks.architectures import mlp
from tests import cases


def theirs(weights, structure, likelihood="classification", outputs=3, **options):
    net = mlp(4, 6, outputs).double()
    x, y = cases.data(likelihood, outputs=outputs, dtype=torch.float64)
    noise = {"sigma_noise": 0.4} if likelihood == "regression" else {}
    options = {"prior_precision": 2.0, "temperature": 0.5, **noise, **options}
    fitted = laplace.Laplace(net, likelihood, weights, structure, **options)
    fitted.fit(DataLoader(TensorDataset(x, y), 32))
    return fitted, net, x


def assert_same_gaussian(base, fitted, x):
    mean, covariance = fitted._glm_predictive_distribution(x)
    prediction = base.predict(x)
    torch.testing.assert_close(prediction.mean, mean)
    torch.testing.assert_close(prediction.variance, covariance.diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize("weights", ["last_layer", "all"])
@pytest.mark.parametrize("structure", ["kron", "full", "diag"])
@pytest.mark.parametrize(
    ("likelihood", "outputs"), [("classification", 3), ("regression", 1), ("regression", 3)]
)
def test_rgpr_goes_on_top_of_the_same_posterior(weights, structure, likelihood, outputs, tmp_path):
    fitted, net, x = theirs(weights, structure, likelihood, outputs)
    model = rgpr.RGPR(rgpr.from_laplace(fitted)).fit(x)
    assert_same_gaussian(model.base, fitted, x)
    assert model.layers == ["input", "features"]
    if likelihood == "classification":
        assert model.predict(1e12 * x).confidence.max() < 1 / 3 + 1e-3
    else:
        assert model.predict(x).noise_std.tolist() == pytest.approx([0.4] * outputs)
    if weights == "last_layer":
        model.save(tmp_path / "model")
        cases.assert_same(rgpr.load(tmp_path / "model", net).predict(x), model.predict(x))
    else:
        with pytest.raises(TypeError, match="lives in laplace-torch"):
            model.save(tmp_path / "model")


@pytest.mark.parametrize(
    ("structure", "options"),
    [("kron", {"damping": True}), ("diag", {"prior_precision": torch.rand(21).double() + 1})],
)
def test_last_layer_options_that_rgpr_lacks_are_still_honoured(structure, options):
    fitted, _, x = theirs("last_layer", structure, **options)
    assert_same_gaussian(rgpr.from_laplace(fitted), fitted, x)


def test_an_unfitted_or_foreign_object_is_refused():
    with pytest.raises(RuntimeError, match="fitted"):
        rgpr.from_laplace(laplace.Laplace(mlp(4, 3), "classification"))
    with pytest.raises(TypeError, match="not a Sequential"):
        rgpr.from_laplace(mlp(4, 3))
