"""`rgpr.fit` against the public steps on the same halves."""

import pytest
import torch

import rgpr
from rgpr import metrics
from rgpr.extension import dealing
from tests import cases
from tests.extension.test_fitting import KINDS, bent, splits


@pytest.mark.parametrize("build", [cases.network, bent])
@pytest.mark.parametrize("kind", KINDS)
def test_one_call_equals_the_public_steps_on_its_two_halves(kind, build):
    net, (train, validation, test) = build(kind), splits(kind)
    model = rgpr.fit(net, train, validation, kind, seed=3)
    order = dealing.ranks(torch.arange(400), None, torch.Generator().manual_seed(3)).argsort()
    calibration, tuning = (tuple(part[half] for part in validation) for half in order.chunk(2))
    steps = rgpr.RGPR(model.base, taps="radial").fit(train).tune(tuning).calibrate(calibration)
    ours, expected = model.predict(2 * test[0]), steps.predict(2 * test[0])
    if kind == "regression":  # a classifier's σ² follows from random damage
        cases.assert_same(ours, expected, 5e-3)
    torch.testing.assert_close(ours.novelty, expected.novelty, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.p_value, expected.p_value, rtol=0, atol=0.011)
    fallback = rgpr.PointEstimate if kind == "regression" else rgpr.TemperatureScaling
    assert type(model.base) is (fallback if build is bent else rgpr.LastLayerLaplace)
    if kind == "classification":
        base, tempered, whole = (
            metrics.nll(each.predict(tuning).probs, tuning[1])
            for each in (model.base, rgpr.TemperatureScaling(net).fit(tuning), model)
        )
        assert base <= tempered + 1e-6
        p, q = (each.predict(tuning).probs for each in (model.base, model))
        spent = (whole - base) / min(0.01, 0.05 * base), (p * (p / q).log()).sum(1).mean() / 0.01
        assert max(spent) < 1.01
