"""The library on another device than the CPU."""

import copy

import pytest
import torch
from torch import nn

import rgpr
from rgpr import cnngp, precision, torch_settings
from rgpr_lab.networks import training as lab_training
from tests import cases
from tests.saved import calibrated
from tests.test_module import assert_agrees

every = pytest.mark.parametrize(("name", "likelihood"), cases.EVERY)
both = pytest.mark.parametrize("likelihood", ["classification", "regression"])
TRAINED_WITH_DROPOUT = ("swag", "svdkl", "gpdnn")  # whose masks the device draws


@every
def test_a_moved_model_agrees_with_the_cpu(name, likelihood, device):
    x = cases.data()[0]
    model = cases.extended(name, None, likelihood, taps="whitened")
    expected = model.predict(x)
    cases.assert_same(model.to(device).predict(x), expected, 1e-3)
    cases.assert_same(model.predict(x.to(device)), expected, 1e-3)


@every
def test_a_model_is_fitted_tuned_saved_and_loaded_there(name, likelihood, device, tmp_path):
    network, (x, y) = cases.network(likelihood).to(device), cases.data(likelihood)
    model = cases.extended(name, network, likelihood, (x.to(device), y.to(device)))
    if name not in TRAINED_WITH_DROPOUT:
        cases.assert_same(model.predict(x), cases.extended(name, None, likelihood).predict(x), 1e-2)
    model.tune(cases.data(likelihood, seed=1)).calibrate(cases.data(likelihood, seed=2))
    assert model.predict(1e20 * x).variance.isfinite().all()
    assert model.predict(x, link="mc").mutual_information.isfinite().all()
    if name != "ensemble":
        model.save(tmp_path / "model")
        loaded = rgpr.load(
            tmp_path / "model", None if name == "svgp" else cases.network(likelihood)
        )
        cases.assert_same(loaded.predict(x), model.predict(x), 1e-3)


@both
def test_fit_evaluate_and_the_module_agree_with_the_cpu(likelihood, device):
    train, validation, test = (cases.data(likelihood, 300, seed=seed) for seed in range(3))
    here, there = (
        rgpr.fit(cases.network(likelihood).to(where), train, validation, likelihood)
        for where in ("cpu", device)
    )
    for x in (test[0], 1e3 * test[0]):
        cases.assert_same(there.predict(x), here.predict(x), 1e-2)
        outputs = there.module()(x.to(device))
        assert {value.device.type for value in outputs.values()} == {device.type}
        assert_agrees({name: v.cpu() for name, v in outputs.items()}, there.predict(x), 1e-3)
    torch.testing.assert_close(there.distance(x), here.distance(x), rtol=1e-3, atol=0)
    found, expected = (
        rgpr.evaluate(model, test, {"far": x}, train=train).scores for model in (there, here)
    )
    assert found["AUROC, far"] == pytest.approx(expected["AUROC, far"], abs=0.02)
    if likelihood == "classification":
        assert there.radius(0.4) == pytest.approx(here.radius(0.4), rel=1e-2)


@pytest.mark.parametrize("name", ["point", "temperature", "kron", "full", "diag", "gpdnn", "bno"])
def test_the_module_has_gradients_there(name, device):
    model, gradients = cases.extended(name), []
    if name in ("gpdnn", "bno") and device.type in precision.WITHOUT_FLOAT64:
        with pytest.raises(TypeError, match=r'float64.*use model.to\("cpu"\)'):
            model.to(device).module()
        return
    for where in ("cpu", device):
        x = cases.data()[0].to(where).requires_grad_()
        model.to(where).module()(x)["probs"][:, 0].sum().backward()
        gradients.append(x.grad.cpu())
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "seeded", [torch_settings.seeded, lab_training.seeded], ids=["rgpr", "lab"]
)
def test_a_seed_reaches_dropout_there_and_leaves_no_trace(seeded, device):
    def masks(seed):
        with seeded(seed):
            return nn.functional.dropout(torch.ones(200, device=device)).cpu()

    torch.manual_seed(0)
    first, after = masks(1), torch.rand(5, device=device).cpu()
    assert masks(1).equal(first)
    assert not masks(2).equal(first)
    torch.manual_seed(0)
    assert torch.rand(5, device=device).cpu().equal(after)


@pytest.mark.parametrize("name", TRAINED_WITH_DROPOUT)
def test_training_there_is_repeatable(name, device):
    first, second = (cases.fitted(name, cases.network().to(device)) for _ in range(2))
    cases.assert_same(first.predict(cases.data()[0]), second.predict(cases.data()[0]))


@pytest.mark.parametrize("features", [cnngp.RandomFeatures, cnngp.SORF])
def test_cnn_gp_agrees_with_the_cpu(features, device):
    backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2))
    here = nn.Sequential(cnngp.with_dropout(backbone), cnngp.GPHead(16, 3, features=features))
    there, x = copy.deepcopy(here).to(device), torch.rand(20, 1, 8, 8)
    cases.assert_same(*(rgpr.MCDropout(each).predict(x) for each in (here, there)), 1e-3)
    cnngp.elbo(there, x.to(device), torch.arange(20) % 3, total=20).backward()
    assert all(weight.grad.isfinite().all() for weight in there.parameters())


@every
def test_a_default_device_changes_nothing(name, likelihood, device, tmp_path):
    network = cases.network(likelihood).to(device)
    train, validation, (x, _) = (cases.data(likelihood, seed=seed) for seed in range(3))

    def results():
        model = cases.extended(name, network, likelihood, train).tune(train).calibrate(validation)
        model.save(tmp_path / "model")
        found = rgpr.load(tmp_path / "model", cases.networks(name, network, likelihood)).predict(
            x, seed=1
        )[:9]
        drawn = model.predict(x, link="mc")
        return found.variance, found.p_value, found.mutual_information, drawn.novelty

    expected = results()
    with device:
        found = results()
    torch.testing.assert_close(found, expected)


@both
def test_a_default_device_reaches_the_network_but_not_fit_or_evaluate(likelihood, device):
    class Offset(nn.Module):
        def forward(self, x):
            return x + torch.zeros(4)

    network = cases.network(likelihood).insert(0, Offset()).to(device)
    train, validation, test = (cases.data(likelihood, seed=seed) for seed in range(3))
    plain = rgpr.fit(cases.network(likelihood), train, validation, likelihood)
    with device:
        model = rgpr.fit(network, train, validation, likelihood)
        found, scores = (
            model.predict(test),
            rgpr.evaluate(model, test, {"far": 99 * test[0]}).scores,
        )
        if likelihood == "classification":
            assert rgpr.metrics.ece(found.probs, test[1]) == scores["ECE"]["model"]
            assert rgpr.metrics.auroc(found.novelty, found.novelty) == 0.5
            assert rgpr.metrics.brier(found.probs, test[1]) == scores["Brier"]["model"]
            head = cnngp.GPHead(4, 3, features=cnngp.SORF)
            assert cnngp.elbo(head, test[0].to(device), test[1], total=96).isfinite()
    cases.assert_same(found, plain.predict(test), 1e-2)


@pytest.mark.filterwarnings("ignore:.*worse than chance")  # the networks are untrained
@pytest.mark.parametrize("name", calibrated.SINCE_3)
def test_encoders_several_labels_and_positions_agree_with_the_cpu(name, device):
    build, data, make = calibrated.SINCE_3[name]
    network, (train, validation, test) = build(), map(data, range(3))
    here, there = (
        make(each, train, validation, "classification")
        for each in (network, copy.deepcopy(network).to(device))
    )
    found, expected = there.predict(test), here.predict(test)
    cases.assert_same(found, expected, 1e-2)
    assert (found.p_value - expected.p_value).abs().mean() < 0.01
    assert there.module()(test[0].to(device))["p_value"].shape == expected.p_value.shape
