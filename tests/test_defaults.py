"""The default settings give the right numbers on awkward data, or refuse."""

import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils import data as loading

import rgpr
from rgpr import metrics
from rgpr_lab.networks.architectures import mlp
from tests import cases


def trained(network, x, y, steps=100):
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        cases.loss(network(x), y).backward()
        optimizer.step()
    return network.eval()


def splits(kind="classification", rows=600):
    return [cases.data(kind, rows, seed=seed) for seed in range(3)]


@pytest.mark.parametrize(
    "base",
    [
        rgpr.LastLayerLaplace,
        lambda net: rgpr.LastLayerLaplace(net, structure="diag"),
        rgpr.KroneckerLaplace,
        lambda net: rgpr.KroneckerLaplace(net, predictive="sampled"),
    ],
)
@pytest.mark.parametrize(("rows", "noise"), [(200, 3), (40, 4)])
def test_no_default_prior_drowns_a_head_on_wide_features(base, rows, noise):
    y = torch.arange(rows + 1000) % 10
    x = nn.functional.normalize(torch.randn(10, 384)[y] + noise * torch.randn(len(y), 384)) * 20
    net, train = trained(nn.Linear(384, 10), x[:rows], y[:rows], 300), (x[:rows], y[:rows])
    evidence = rgpr.LastLayerLaplace(net, prior_precision="evidence")
    plain, ours, widest = (
        metrics.ece(each.fit(train).predict(x[rows:]).probs, y[rows:])
        for each in (rgpr.PointEstimate(net), base(net), evidence)
    )
    assert ours < plain + 0.03 < widest - 0.2


@pytest.mark.parametrize("rows", [24, 60])
def test_few_validation_rows_keep_the_nll_and_can_reject(rows):
    net, (train, (x, y), test) = cases.network(), splits()
    plain = metrics.nll(net(test[0]).detach().softmax(dim=1), test[1])
    for validation in list(zip(x.split(rows), y.split(rows), strict=True))[:10]:
        model = rgpr.fit(net, train, validation)
        assert metrics.nll(model.predict(test).probs, test[1]) < plain + 0.1
        assert (model.predict(1e3 * test[0]).p_value <= 0.05).all()


def test_too_few_held_out_rows_give_sets_and_no_p_values():
    model = cases.extended("kron").calibrate(cases.data(rows=18, seed=1))
    found = model.predict(cases.data()[0])
    assert found.sets(0.9).shape == (96, 3)
    with pytest.raises(AttributeError, match="18 held-out rows.*at least 19"):
        _ = found.p_value
    assert "p_value" not in model.module()(cases.data()[0])


def test_decisions_are_given_only_for_the_link_that_was_calibrated(tmp_path):
    x = cases.data()[0]
    cases.extended("kron").calibrate(cases.data(seed=1), link="mc").save(tmp_path / "model")
    model = rgpr.load(tmp_path / "model", cases.network())
    assert model.predict(x, "mc").sets().shape == (96, 3)
    with pytest.raises(RuntimeError, match="calibrated with link='mc'"):
        model.predict(x).sets()


@pytest.mark.parametrize("name", ["point", "kron", "linearized", "ensemble", "bno"])
def test_the_band_of_a_network_that_knows_its_rows_by_heart_covers_new_ones(name):
    x = torch.randn(1150, 8)
    y = x[:, :1].sin() + 0.5 * x[:, 1:2] + 0.3 * torch.randn(1150, 1)
    net = trained(mlp(8, 64, 1), x[:150], y[:150], 300)
    assert (net(x[:150]) - y[:150]).abs().mean() < 0.03
    found = cases.fitted(name, net, "regression", (x[:150], y[:150])).predict(x[150:])
    errors, spread = (found.mean - y[150:]).abs(), found.std.hypot(found.noise_std)
    assert (errors < 1.96 * spread).double().mean() > 0.85
    assert spread.mean() < 1.5 * errors.square().mean().sqrt()


def test_a_small_network_on_many_rows_keeps_its_own_error_as_the_noise():
    x = torch.randn(2000, 60)
    net = nn.Linear(60, 1)
    y = net(x).detach() + 0.01 * torch.randn(2000, 1)
    noise = rgpr.PointEstimate(net, "regression").fit((x, y)).noise_std.item()
    assert noise == pytest.approx(0.01, rel=0.08)


@pytest.mark.parametrize("rows", [[7], [0, 300, 599]])
@pytest.mark.parametrize("taps", ["fit", "radial", "standardized", "whitened"])
def test_a_few_wild_training_rows_change_nothing(rows, taps):
    net, ((x, y), validation, (new, _)) = cases.network(), splits()
    dirty, clean = x.clone(), ~torch.isin(torch.arange(600), torch.tensor(rows))
    dirty[rows, 1] = -9999

    def variance(train):
        if taps == "fit":
            return rgpr.fit(net, train, validation).predict(20 * new).variance
        return rgpr.RGPR(rgpr.PointEstimate(net), taps=taps).fit(train).predict(20 * new).variance

    torch.testing.assert_close(
        variance((dirty, y)), variance((x[clean], y[clean])), rtol=0.01, atol=0
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: (2 * torch.randn(n, 4)).exp(),
        lambda n: torch.empty(n, 4).cauchy_(),
        lambda n: (
            torch.randn(n, 4).exp() * (torch.rand(n, 4) < torch.tensor([1, 0.1, 0.01, 0.003]))
        ),
    ],
)
def test_long_tails_and_sparse_columns_stay_inside_the_fence(draw):
    for _ in range(5):
        model = rgpr.RGPR(rgpr.PointEstimate(cases.network()), taps="radial").fit(draw(2000))
        assert (model.distance(draw(2000)) > 2).double().mean() < 0.005


def test_a_rare_class_far_from_all_others_is_not_wild():
    def rows():
        y = (torch.arange(1000) % 200 == 150).long()
        return torch.randn(1000, 2) + 500 * y[:, None], y

    net = nn.Linear(2, 2)
    net.load_state_dict(
        {"weight": torch.tensor([[0.0, 0], [0.02, 0]]), "bias": torch.tensor([0, -5.0])}
    )
    x, y = rows()
    assert rgpr.fit(net, rows(), rows()).distance(x[y == 1]).max() < 1.1


@pytest.mark.parametrize("name", ["point", "kron", "linearized"])
def test_one_mistyped_target_does_not_set_the_noise(name):
    train, validation, _ = splits("regression")

    def noises():
        base = cases.fitted(name, None, "regression", train)
        return torch.stack([base.noise_std, base.tune(validation).noise_std])

    clean = noises()
    train[1][5, 0] = validation[1][3, 0] = 9999
    torch.testing.assert_close(noises(), clean, rtol=0.1, atol=0)


def test_one_wild_validation_row_does_not_set_the_temperature():
    net, (x, y) = cases.network(), cases.data(rows=300, seed=1)
    clean = rgpr.TemperatureScaling(net).fit((x, y)).temperature
    x[0] = 9999 * x[1]
    assert rgpr.TemperatureScaling(net).fit((x, y)).temperature == pytest.approx(clean, rel=0.05)


def test_a_much_repeated_row_leaves_the_novelty_of_the_others_in_order():
    net, (train, validation, (x, _)) = cases.network(), splits()
    preset = 2 * torch.eye(4)[:1].repeat(600, 1), torch.zeros(600).long()
    crowded = ([*map(torch.cat, zip(each, preset, strict=True))] for each in (train, validation))
    once, often = (
        rgpr.fit(net, *map(tuple, data)).predict(x * torch.linspace(0.5, 2, 600)[:, None]).novelty
        for data in ((train, validation), crowded)
    )
    assert torch.stack([once, often]).argsort().argsort().double().corrcoef()[0, 1] > 0.97


@pytest.mark.parametrize("form", [lambda x: x[:, :56], lambda x: x - x.mean(0), lambda x: 1 - x])
def test_faint_noise_on_blank_pixels_leaves_the_model_calibrated(form):
    pixels, labels = (torch.tensor(each) for each in load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    parts = (each[order].tensor_split([900, 1300]) for each in (form(pixels.float() / 16), labels))
    train, validation, (x, y) = zip(*parts, strict=True)
    net, noisy = trained(mlp(x.shape[1], 64, 10), *train), x + 0.08 * torch.randn_like(x)
    ours, tempered = (
        metrics.ece(model.predict(noisy).probs, y)
        for model in (
            rgpr.fit(net, train, validation),
            rgpr.TemperatureScaling(net).fit(validation),
        )
    )
    assert ours < tempered + 0.03


def test_training_rows_are_recognised_among_very_many():
    train, (x, y) = cases.data(rows=150_000), cases.data(rows=2000, seed=1)
    model = rgpr.RGPR(rgpr.PointEstimate(cases.network()), variance=1.0).fit(train)
    with pytest.raises(ValueError, match="validation rows are also training rows"):
        model.calibrate((torch.cat([train[0][:2000], x]), y.repeat(2)))
    assert model.calibrate((x, y)).predict(x).calibrated


def test_training_rows_are_not_taken_for_held_out_ones():
    net, (train, validation, _) = cases.network(), splits(rows=1200)
    mixed = tuple(torch.cat([a[-400:], b[:400]]) for a, b in zip(train, validation, strict=True))
    loader = loading.DataLoader(loading.TensorDataset(*train), 50, collate_fn=shaken)
    mistakes = [
        lambda: rgpr.fit(net, train, (mixed[0].double(), mixed[1])),
        lambda: rgpr.fit(net, loader, loader),
        lambda: rgpr.fit(net, train, validation).calibrate(mixed),
        lambda: rgpr.RGPR(cases.fitted("kron", train=train)).fit(validation).calibrate(train),
        lambda: cases.fitted("kron", None, "regression").tune(cases.data("regression")),
    ]
    for mistake in mistakes:
        with pytest.raises(ValueError, match="validation rows are also training rows"):
            mistake()


def shaken(examples):
    x, y = loading.default_collate(examples)
    return x + 0.01 * torch.randn_like(x), y


@pytest.mark.parametrize("values", [2, 4, 8])
def test_rows_that_repeat_by_chance_are_held_out_all_the_same(values):
    def rows(n):
        x = torch.randint(values, (n, 4)).float()
        return x, cases.network()(x).argmax(dim=1)

    assert rgpr.fit(cases.network(), rows(500), rows(300)).predict(rows(9)).sets().shape == (9, 3)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"drop_last": True}, {"batch_size": None, "shuffle": True}]
)
def test_a_training_loader_is_predicted_whole_and_in_order(options):
    model, (x, y) = cases.fitted("point"), cases.data(rows=100)
    rows = loading.TensorDataset(x, y) if options.get("batch_size", 1) else list(x.split(30))
    found = model.predict(loading.DataLoader(rows, **{"batch_size": 32} | options))
    torch.testing.assert_close(found.mean, model.predict(x).mean, rtol=1e-5, atol=1e-5)


def test_a_sampler_keeps_its_own_fixed_order_and_a_random_subset_is_refused():
    model, x = cases.fitted("point"), cases.data()[0]
    found = model.predict(loading.DataLoader(x, 2, sampler=[5, 1, 3], drop_last=True))
    torch.testing.assert_close(found.mean, model.predict(x[[5, 1, 3]]).mean, rtol=1e-5, atol=1e-5)
    for rows in (range(2), range(50)):
        with pytest.raises(ValueError, match="shuffles, and draws only some"):
            model.predict(loading.DataLoader(x, 8, sampler=loading.SubsetRandomSampler(rows)))


@pytest.mark.parametrize("names", ["wxyz", "aabc", [3, 2, 1, 0]])
def test_a_frame_without_the_fitted_names_is_refused(names):
    x, y = cases.data()
    model = cases.fitted("kron", train=(pd.DataFrame(x.numpy(), columns=[*"abcd"]), y))
    with pytest.raises(ValueError, match="add or rename"):
        model.predict(pd.DataFrame(x.numpy(), columns=[*names]))


def test_the_energy_of_one_logit_favours_neither_class():
    y = (torch.arange(300) % 5 == 0).long()
    x, net = torch.randn(300, 1) + 8 * y[:, None] - 4, nn.Identity()
    for sign, labels in ((1, y), (-1, 1 - y)):
        between = {"between": 0.3 * torch.randn(100, 1)}
        found = rgpr.evaluate(rgpr.PointEstimate(net), (sign * x, labels), between)
        assert found.scores["AUROC, between"]["energy"] > 0.99


def test_a_default_rate_that_ruins_the_network_is_lowered():
    x, y = cases.data(rows=300)
    first, last = trained(mlp(4, 16, 3), x, y)[::2]
    with torch.no_grad():  # the same function, on which the usual steps are far too long
        first.weight *= 100
        first.bias *= 100
        last.weight /= 100
    net = nn.Sequential(first, nn.ReLU(), last)
    default, usual = (
        metrics.nll(rgpr.SWAG(net).fit((x, y), 3, lr).predict(x).probs, y) for lr in (None, 0.01)
    )
    assert default < 0.5 < 1 < usual


def test_dropout_that_ruins_the_network_is_refused():
    net = cases.network()
    net[3].p = 0.95
    with pytest.raises(ValueError, match="MCDropout is worse than its network"):
        rgpr.MCDropout(net).fit(cases.data())


def test_single_rows_are_trained_on_unless_batch_norm_cannot():
    x, y = cases.data(rows=30)
    single = list(zip(x.split(1), y.split(1), strict=True))
    assert rgpr.SWAG(mlp(4, 8, 3)).fit(single, 1, 0.01, snapshots_per_epoch=30).snapshots == 30
    with pytest.raises(ValueError, match="at least two rows for the network's BatchNorm"):
        rgpr.SWAG(cases.network()).fit([(x, y), *single], 2)
