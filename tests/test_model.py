"""Promises that hold for every base method, alone and under RGPR."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import rgpr
from tests import cases

every = pytest.mark.parametrize(("name", "likelihood"), cases.EVERY)
with_network = pytest.mark.parametrize("name", cases.WITH_NETWORK)
classifiers = pytest.mark.parametrize("name", cases.BASES)


@every
def test_a_row_does_not_depend_on_its_batch(name, likelihood):
    model, x = cases.extended(name, None, likelihood), cases.data(seed=1, rows=10)[0]
    whole = model.predict(x)
    cases.assert_same(model.predict(x, batch_size=1), whole, 1e-4)
    assert whole.mean.shape == whole.variance.shape == (10, 3)
    assert {whole.mean.dtype, whole.variance.dtype, whole.residual_variance.dtype} == {
        torch.float64
    }


@pytest.mark.parametrize("name", ["kron", "full", "diag", "linearized", "sampled"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_a_fit_does_not_depend_on_the_batch_size(name, likelihood):
    x, y = cases.data(likelihood, dtype=torch.float64)
    small = list(zip(x.split(5), y.split(5), strict=True))
    net = cases.network(likelihood, dtype=torch.float64)
    first, second = (
        cases.extended(name, net, likelihood, t, taps="whitened") for t in ((x, y), small)
    )
    cases.assert_same(first.predict(x), second.predict(x), 1e-5)


@every
def test_rgpr_keeps_the_mean_and_adds_to_the_variance(name, likelihood):
    model, x = cases.extended(name, None, likelihood), cases.data(seed=1)[0]
    ours, base = model.predict(x), model.base.predict(x)
    assert torch.equal(ours.mean, base.mean)
    assert (ours.residual_variance > 0).all()
    added = ours.variance - base.variance
    torch.testing.assert_close(added.mean(dim=1), ours.residual_variance)
    # A regression's outputs each get a fixed share, in their own unit.
    shares = added[:1] / added[0].mean() if likelihood == "regression" else torch.ones(1, 3)
    torch.testing.assert_close(added, ours.residual_variance[:, None] * shares)


@every
def test_randomness_comes_from_the_seed_alone(name, likelihood):
    x, net = cases.data()[0], cases.network(likelihood)
    predictions = []
    for noise in (1, 2):
        state = torch.manual_seed(noise).get_state()
        model = cases.extended(name, net, likelihood).tune(cases.data(likelihood, seed=1))
        predictions.append(model.predict(x, "mc", seed=3))
        assert torch.equal(torch.get_rng_state(), state)
    cases.assert_same(*predictions)
    if likelihood == "classification":
        assert not torch.equal(model.predict(x, "mc", seed=4).probs, predictions[0].probs)


def snapshot(network):
    return {
        "values": {name: value.tolist() for name, value in network.state_dict().items()},
        "parameters": [
            (id(p), p.requires_grad, p.grad is None or p.grad.tolist())
            for p in network.parameters()
        ],
        "buffers": [id(buffer) for buffer in network.buffers()],
        "modules": [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in network.modules()
        ],
    }


@with_network
def test_a_network_in_train_mode_predicts_as_in_eval_mode_and_is_left_as_found(name):
    net, (x, y) = cases.network().train(), cases.data()
    net[3].eval()
    net[-1].bias.grad = torch.ones(3)
    before, inputs = snapshot(net), x.clone()
    prediction = cases.extended(name, net, train=(x, y)).to("cpu").predict(x)
    assert snapshot(net) == before
    assert torch.equal(x, inputs)
    cases.assert_same(prediction, cases.extended(name).predict(x))


class Fragile(nn.Module):
    def forward(self, x):
        if x.abs().max() > 100:
            raise KeyError("fragile")
        return x


@with_network
def test_a_failure_leaves_the_network_and_the_model_as_they_were(name):
    net, (x, y) = cases.network().insert(1, Fragile()).train(), cases.data()
    model, before = cases.extended(name, net), snapshot(net)
    expected, bad = model.predict(x), [(x, y), (1e4 * x, y)]
    for call in (model.predict, model.fit, model.tune):
        with pytest.raises(KeyError, match="fragile"):
            call(bad)
    with pytest.raises(KeyError, match="fragile"):
        model.base.fit(bad[::-1])
    assert snapshot(net) == before
    cases.assert_same(model.predict(x), expected)


@classifiers
def test_a_frozen_network_and_inference_mode_change_nothing(name):
    frozen, validation = cases.network().requires_grad_(False), cases.data(seed=1)
    expected = cases.extended(name).tune(validation).predict(validation[0])
    with torch.inference_mode():
        train, validation = cases.data(), cases.data(seed=1)
        model = cases.extended(name, frozen, train=train).tune(validation)
        cases.assert_same(model.predict(validation[0]), expected)
    cases.assert_same(model.predict(validation[0]), expected)


@with_network
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_precisions_agree_with_float32(name, dtype):
    x = cases.data(seed=1)[0]
    actual = cases.extended(name, cases.network(dtype=dtype)).predict(x).probs
    assert (actual - cases.extended(name).predict(x).probs).abs().mean() < 0.01


class Wrapped(nn.Module):
    def __init__(self, body, wrap):
        super().__init__()
        self.body, self.wrap = body, wrap

    def forward(self, x):
        return self.wrap(self.body(x))


@with_network
@pytest.mark.parametrize("wrap", [lambda f: SimpleNamespace(logits=f), lambda f: {"logits": f}])
def test_outputs_with_logits_are_unwrapped(name, wrap):
    x = cases.data()[0]
    wrapped = cases.extended(name, Wrapped(cases.network(), wrap))
    cases.assert_same(wrapped.predict(x), cases.extended(name).predict(x))


@with_network
def test_a_single_logit_gives_two_columns(name):
    x, y = cases.data(outputs=1)
    model = cases.extended(name, Wrapped(cases.network(outputs=1), torch.squeeze), train=(x, y))
    prediction = model.tune((x, y)).predict(x, batch_size=95)
    assert (prediction.mean.shape, prediction.probs.shape) == ((96, 1), (96, 2))
    assert rgpr.metrics.accuracy(prediction.probs, y) > 0.9


@pytest.mark.parametrize("name", cases.REGRESSORS)
def test_regression_targets_may_be_flat_or_a_column(name):
    (x, y), net = cases.data("regression", outputs=1), cases.network("regression", outputs=1)
    flat, column = (
        cases.extended(name, net, "regression", (x, t)).predict(x) for t in (y[:, 0], y)
    )
    cases.assert_same(flat, column)
    assert (flat.std.shape, flat.noise_std.shape) == ((96, 1), (1,))


@every
def test_an_empty_batch_gives_an_empty_prediction_but_cannot_be_fitted(name, likelihood):
    model, (x, y) = cases.extended(name, None, likelihood), cases.data(likelihood)
    prediction = model.predict(x[:0])
    assert (prediction.variance.shape, prediction.residual_variance.shape) == ((0, 3), (0,))
    for fit in (model.fit, model.base.fit):
        with pytest.raises(ValueError, match="empty"):
            fit((x[:0], y[:0]))


@classifiers
def test_bad_inputs_are_named(name):
    model, (x, y) = cases.extended(name), cases.data()
    for wrong in (x[:, :3], x[0], x[:, None]):
        with pytest.raises(ValueError, match=r"the model takes \(rows, 4\)"):
            model.predict(wrong)
    x[7, 0] = torch.nan
    for call in (model.predict, model.fit, model.tune, model.base.fit):
        with pytest.raises(ValueError, match="inputs contain NaN or inf in row 7 "):
            call((x, y))


@with_network
def test_bad_training_data_are_named(name):
    x, y = cases.data()
    with pytest.raises(ValueError, match=r"from 0 to 2.*rows 2, 5.*the first is 3"):
        cases.fitted(name, train=(x, y + 1))
    with pytest.raises(ValueError, match="one-hot"):
        cases.fitted(name, train=(x, torch.eye(3)[y]))
    with pytest.raises(ValueError, match=r"cannot take inputs of shape \(2, 3\)"):
        cases.fitted(name, train=(x[:, :3], y))


@pytest.mark.parametrize("name", cases.REGRESSORS)
def test_bad_regression_targets_are_named(name):
    x, y = cases.data("regression")
    if name != "svgp":
        with pytest.raises(ValueError, match="3 outputs"):
            cases.fitted(name, None, "regression", (x, y[:, 0]))
    y[3, 1] = torch.inf
    with pytest.raises(ValueError, match="targets contain NaN or inf in row 3 "):
        cases.fitted(name, None, "regression", (x, y))


@with_network
@pytest.mark.parametrize(
    ("ending", "wrap"),
    [
        ("softmax", nn.Softmax(dim=1)),
        ("log-softmax", lambda f: nn.functional.log_softmax(f, 1)),
        ("log-softmax", lambda f: f.softmax(1).log()),
        ("sigmoid", torch.sigmoid),
    ],
)
def test_a_network_that_returns_probabilities_is_refused(name, ending, wrap):
    with pytest.raises(ValueError, match=f"ends in {ending},"):
        cases.fitted(name, Wrapped(cases.network(), wrap))


@pytest.mark.parametrize("name", ["kron", "svdkl"])
@pytest.mark.parametrize("wrap", [lambda f: 2 * f, torch.relu_, torch.tanh])
def test_a_last_layer_that_is_not_linear_is_refused(name, wrap):
    net = cases.network()
    net[-1].bias.data += 50  # so that the ReLU changes no value
    with pytest.raises(ValueError, match="last layer is an nn.Linear"):
        cases.fitted(name, Wrapped(net, wrap))


@every
def test_predict_needs_fit_unless_there_is_nothing_to_learn(name, likelihood):
    base, x = cases.unfitted(name, None, likelihood), cases.data()[0]
    if likelihood == "classification" and name in ("point", "ensemble", "dropout"):
        cases.assert_same(base.predict(x), cases.fitted(name).predict(x))
    else:
        for call in (base.predict, rgpr.RGPR(base).fit):
            with pytest.raises(RuntimeError, match=r"fit\(train\)"):
                call(x)
    with pytest.raises(RuntimeError, match=r"RGPR needs fit\(train\) before predict\(\)"):
        rgpr.RGPR(base).predict(x)


@with_network
def test_autocast_and_a_network_built_under_inference_mode_change_nothing(name):
    x = cases.data()[0]
    expected = cases.extended(name, taps="whitened").predict(x)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        actual = cases.extended(name, cases.network(), taps="whitened").predict(x)
    cases.assert_same(actual, expected)


def test_layers_that_ignore_eval_mode_are_refused_unless_the_method_controls_them():
    x, norm = cases.data()[0], nn.BatchNorm1d(4, track_running_stats=False)
    with pytest.raises(ValueError, match="BatchNorm without running statistics"):
        cases.fitted("kron", cases.network().insert(0, norm))
    net = nn.Sequential(
        Wrapped(nn.Identity(), lambda h: nn.functional.dropout(h, 0.05)), cases.network()
    )
    with pytest.raises(ValueError, match="dropout that stays on"):
        cases.fitted("kron", net)
    cases.assert_same(*(cases.extended("dropout", net).predict(x) for _ in range(2)))


def test_a_side_branch_after_the_head_is_not_taken_for_it():
    side, x = nn.Linear(3, 3), cases.data()[0]
    net = Wrapped(cases.network(), lambda f: (side(f), f)[1])
    net.side = side
    cases.assert_same(cases.fitted("kron", net).predict(x), cases.fitted("kron").predict(x))


def test_broken_weights_are_not_passed_off_as_uncertainty():
    net = cases.network()
    net[0].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="0.weight holds NaN"):
        rgpr.PointEstimate(net).predict(torch.ones(2, 4))
    with pytest.raises(ValueError, match="0.weight holds NaN"):
        cases.fitted("kron", net)


@every
def test_a_deep_copy_stands_alone(name, likelihood):
    net, x = cases.network(likelihood), cases.data()[0]
    model = cases.extended(name, net, likelihood)
    expected, duplicate = model.predict(x), copy.deepcopy(model)
    net[0].weight.data.zero_()
    cases.assert_same(duplicate.predict(x), expected)


@with_network
def test_to_moves_a_copy_of_the_network(name):
    net, x = cases.network(), cases.data()[0]
    model = cases.extended(name, net)
    base, expected = model.base, model.predict(x)
    assert model.to("meta").base.network[0].weight.is_meta
    assert not net[0].weight.is_meta
    cases.assert_same(base.predict(x), cases.fitted(name).predict(x))
    assert torch.equal(base.predict(x).mean, expected.mean)


def test_a_new_base_method_is_one_small_class():
    class Jitter(rgpr.BaseMethod):
        def outputs(self, x, samples, seed):
            mean = self.forward(x)
            return rgpr.Gaussian(mean, torch.ones_like(mean))

    x, y = cases.data()
    model = rgpr.RGPR(Jitter(cases.network()).fit((x, y))).fit(x).tune((x, y))
    assert rgpr.metrics.accuracy(model.predict(x).probs, y) > 0.9
    assert model.predict(1e12 * x).confidence.max() < 1 / 3 + 1e-3
    with pytest.raises(TypeError, match="Jitter cannot be saved"):
        model.save("unused")


def test_importing_the_library_loads_no_heavy_extras():
    heavy = {"pandas", "matplotlib", "gpytorch", "papermill"}
    code = f"import rgpr, sys; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['gpytorch'] = None; import rgpr; rgpr.gp"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[gp]"' in result.stderr
