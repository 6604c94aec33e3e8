import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rgpr
from rgpr.kernels import dscs_diagonal
from tests import cases

TAPS = ["raw", "standardized", "whitened"]
rays = st.lists(st.floats(-1, 1, width=32), min_size=4, max_size=4).map(torch.tensor)
rays = rays.filter(lambda ray: ray.norm() > 0.1).map(lambda ray: ray[None] / ray.norm())
extended = functools.cache(cases.extended)


@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize("name", cases.BASES)
@given(ray=rays)
def test_confidence_reaches_uniform_along_any_ray(name, taps, ray):
    exponents = torch.arange(0, 31, 2)
    prediction = extended(name, taps=taps).predict(10.0 ** exponents[:, None] * ray, samples=2)
    assert prediction.variance.isfinite().all()  # so the limit is computed, not filled in
    torch.testing.assert_close(prediction.probs.sum(dim=1), torch.ones(16).double())
    assert (prediction.probs[exponents >= 12] - 1 / 3).abs().max() < 1e-3


@pytest.mark.parametrize("taps", TAPS)
@given(ray=rays)
def test_variance_grows_with_the_cube_across_the_end_of_float32(taps, ray):
    scales = torch.tensor([1e9, 1e12, 1e15, 1e30])[:, None]
    variance = extended("kron", taps=taps).predict(scales * ray).residual_variance
    slopes = variance.log().diff() / scales.double().log().flatten().diff()
    assert slopes.tolist() == pytest.approx([3, 3, 3], abs=1e-4)


@pytest.mark.parametrize("link", ["probit", "mc"])
@pytest.mark.parametrize("name", cases.BASES)
def test_inputs_that_overflow_the_network_get_the_limit(name, link):
    x = cases.data(rows=3, dtype=torch.float64)[0]
    far = x * torch.tensor([1, 1e300, 1], dtype=torch.float64)[:, None]
    prediction = extended(name, taps="whitened").predict(far, link)
    assert prediction.probs[1].tolist() == [1 / 3] * 3
    assert prediction.variance[1].isposinf().all()
    assert prediction.mean.isfinite().all()
    expected = extended(name, taps="whitened").predict(x, link)
    torch.testing.assert_close(prediction.variance[::2], expected.variance[::2], rtol=1e-4, atol=0)


def test_raw_taps_are_the_formula_as_printed():
    net, x = cases.network(), cases.data()[0]
    model = rgpr.RGPR(rgpr.PointEstimate(net), variance=[1, 2, 3], taps="raw").fit(x)
    assert model.layers == ["input", "3", "features"]
    expected = dscs_diagonal(x) + dscs_diagonal(net[:4](x), 2) + dscs_diagonal(net[:6](x), 3)
    torch.testing.assert_close(model.predict(x).residual_variance.float(), expected)


def test_a_named_layer_is_read_before_an_in_place_relu_overwrites_it():
    net, (x, _), new = cases.network(), cases.data(), cases.data(seed=1)[0]
    model = rgpr.RGPR(rgpr.PointEstimate(net), layers=["1"], variance=2.0).fit(x)
    variance, mean = torch.var_mean(net[:2](x), dim=0, correction=0)
    z = (net[:2](new) - mean) / (variance + 0.01 * variance.mean()).sqrt()
    torch.testing.assert_close(model.predict(new).residual_variance.float(), dscs_diagonal(z, 2))


@pytest.mark.parametrize("name", ["point", "kron", "linearized", "svdkl", "bno"])
def test_a_gaussian_base_and_its_taps_share_one_forward_pass(name):
    model, passes = cases.extended(name), []
    model.base.mean_network.register_forward_hook(lambda *_: passes.append(1))
    model.predict(cases.data()[0])
    assert len(passes) == 1


@pytest.mark.parametrize("taps", TAPS)
def test_auto_adds_a_tenth_in_equal_shares(taps):
    model, x = cases.extended("kron", taps=taps), cases.data()[0]
    for share in torch.tensor(model.variance).diag():
        model.variance = share
        assert model.predict(x).residual_variance.mean().item() == pytest.approx(0.1 / 3, rel=1e-5)


def test_auto_in_regression_follows_the_base_or_else_the_noise():
    train = cases.data("regression", rows=20)
    wide, tight = (
        rgpr.LastLayerLaplace(cases.network("regression"), "regression", prior).fit(train)
        for prior in (1e-3, 1e12)
    )
    point = cases.fitted("point", likelihood="regression")
    shares = {base: 0.01 * base.noise_std.square().mean() for base in (tight, point)}
    shares[wide] = 0.02 * wide.predict(train).variance.mean()
    for base, share in shares.items():
        added = rgpr.RGPR(base).fit(train).predict(train).residual_variance.mean()
        torch.testing.assert_close(added, share)


@pytest.mark.parametrize("taps", TAPS)
def test_constant_data_still_give_a_cubic_residual(taps):
    model = rgpr.RGPR(rgpr.PointEstimate(cases.network()), taps=taps).fit(torch.zeros(9, 4))
    assert model.predict(torch.zeros(1, 4)).residual_variance < 0.11
    assert model.predict(torch.full((1, 4), 1e12)).confidence < 1 / 3 + 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["featurs"]}, "Did you mean 'features'"),
        ({"layers": []}, "distinct names"),
        ({"layers": [nn.ReLU()]}, "named_modules"),
        ({"variance": -1.0}, "non-negative"),
        ({"variance": [1.0, -1.0, 1.0]}, "non-negative"),
        ({"variance": [1.0, 1.0]}, "2 numbers for the 3 taps"),
        ({"variance": "automatic"}, "Did you mean 'auto'"),
        ({"taps": "standardised"}, "Did you mean 'standardized'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        cases.extended("point", **options)


def test_a_bare_network_is_not_a_base():
    with pytest.raises(TypeError, match="Wrap a network first"):
        rgpr.RGPR(cases.network())
