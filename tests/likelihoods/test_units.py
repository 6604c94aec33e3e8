"""Nothing depends on the unit of an output or a column, and a regression's noise is honest."""

import copy

import pytest
import torch
from torch import nn

import rgpr
from tests import cases

OUTPUTS = torch.tensor([1e-6, 1.0, 1e6], dtype=torch.float64)
COLUMNS = torch.tensor([1e6, 1.0, 1e-3, 1.0], dtype=torch.float64)
# These are given no prior in the weights' own units.
UNIT_FREE = {
    "point": rgpr.PointEstimate,
    "kron": rgpr.LastLayerLaplace,
    "full": cases.BASES["full"][0],
    "diag": cases.BASES["diag"][0],
    "linearized": rgpr.KroneckerLaplace,
    **{name: cases.BASES[name][0] for name in ("dropout", "svdkl", "bno", "svgp", "gpdnn")},
}


def predicted(name, outputs=1.0, columns=1.0, taps="standardized", tuned=False):
    """The same network and data, in other units; the result is converted back."""
    net = cases.network("regression", dtype=torch.float64)
    with torch.no_grad():
        net[0].weight /= columns
        net[-1].weight.T.mul_(outputs)
        net[-1].bias *= outputs
    train, validation, (x, _) = (
        (x * columns, y * outputs)
        for x, y in (cases.data("regression", seed=s, dtype=torch.float64) for s in range(3))
    )
    base = UNIT_FREE[name](net, "regression").fit(train, **cases.BASES[name][1])
    model = rgpr.RGPR(base.tune(validation) if tuned else base, taps=taps).fit(train)
    found = (model.tune(validation) if tuned else model).predict(torch.cat([x, 50 * x]))
    return [each / outputs for each in (found.mean, found.std, found.noise_std)]


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("name", UNIT_FREE)
def test_each_output_may_have_its_own_unit(name, tuned):
    expected = predicted(name, tuned=tuned)
    torch.testing.assert_close(
        predicted(name, OUTPUTS, tuned=tuned), expected, rtol=0.02, atol=1e-3
    )


@pytest.mark.parametrize("taps", ["standardized", "whitened"])
@pytest.mark.parametrize("name", UNIT_FREE)
def test_each_column_may_have_its_own_unit(name, taps):
    expected = predicted(name, taps=taps)
    torch.testing.assert_close(predicted(name, 1.0, COLUMNS, taps), expected, rtol=0.02, atol=1e-3)


def test_swag_trains_alike_whatever_the_units():
    def spread(unit, columns):
        net, (x, y) = cases.network("regression"), cases.data("regression")
        with torch.no_grad():
            net[0].weight /= columns
            net[-1].weight *= unit
            net[-1].bias *= unit
        train = x * columns, y * unit
        return cases.fitted("swag", net, "regression", train).predict(train).std / unit

    torch.testing.assert_close(spread(1e4, COLUMNS.float()), spread(1.0, 1.0), rtol=0.01, atol=0)


def test_the_residual_variance_is_the_mean_of_what_the_outputs_get():
    x, y = cases.data("regression")
    base = cases.fitted("kron", likelihood="regression")
    ours = rgpr.RGPR(base).fit((x, y)).predict(9 * x)
    added = ours.variance - base.predict(9 * x).variance
    torch.testing.assert_close(ours.residual_variance, added.mean(dim=1))


@pytest.fixture(scope="module")
def overfitted():
    torch.manual_seed(0)
    x = torch.randn(2060, 8)
    y = x[:, :1] + 0.5 * torch.randn(2060, 1)
    net = nn.Sequential(nn.Linear(8, 128), nn.ReLU(), nn.Dropout(0.001), nn.Linear(128, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x[:60]), y[:60]).backward()
        optimizer.step()
    return net.eval(), *zip(*(part.split([60, 1000, 1000]) for part in (x, y)), strict=True)


@pytest.mark.parametrize("name", cases.REGRESSORS)
def test_tuning_gives_an_overfitted_network_intervals_that_cover_new_rows(name, overfitted):
    net, train, validation, (x, y) = overfitted

    def coverage(model):
        found = model.predict(x)
        return ((found.mean - y).abs() < 1.96 * found.std.hypot(found.noise_std)).double().mean()

    base = cases.fitted(name, copy.deepcopy(net), "regression", train)
    assert coverage(base) > 0.85
    assert 0.92 < coverage(base.tune(validation)) < 0.98
    if name == "point":
        torch.testing.assert_close(
            base.noise_std[0].float(), (net(validation[0]) - validation[1]).square().mean().sqrt()
        )
