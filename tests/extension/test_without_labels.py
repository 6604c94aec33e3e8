"""`rgpr.fit` on one set of rows, on rows without targets, and on an encoder."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr import metrics
from tests import cases, zoo
from tests.test_module import assert_agrees

FORMS = {
    "a tensor": lambda x: x,
    "a list of batches": lambda x: list(x.split(50)),
    "a generator": lambda x: iter(x.split(7)),
    "a dict": lambda x: {"x": x},
    "a loader": lambda x: DataLoader(TensorDataset(x), 32),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("likelihood", ["classification", "regression", "multilabel", None])
def test_inputs_alone_give_p_values_that_hold_and_nothing_that_needs_targets(likelihood, form):
    x, new = cases.data(rows=1600)[0], cases.data(rows=3000, seed=1)[0]
    model = rgpr.fit(cases.network(), validation=FORMS[form](x), likelihood=likelihood)
    found = model.predict(new)
    assert (found.p_value <= 0.1).double().mean().item() == pytest.approx(0.1, abs=0.04)
    assert (model.predict(100 * new).p_value < 0.01).double().mean() > 0.99
    assert not found.calibrated
    torch.testing.assert_close(found.mean, cases.network()(new).double())
    with pytest.raises((RuntimeError, AttributeError), match="need targets|has an encoder"):
        found.interval() if likelihood == "regression" else found.sets()


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("labelled_training", [None, False])
def test_validation_targets_are_enough_for_every_level(likelihood, labelled_training):
    train = None if labelled_training is None else cases.data(likelihood)[0]
    validation, (x, y) = (cases.data(likelihood, 3000, seed=seed) for seed in (1, 2))
    found = rgpr.fit(cases.network(likelihood), train, validation, likelihood).predict(x)
    if likelihood == "regression":
        covered = (found.interval(0.8)[0] <= y) & (y <= found.interval(0.8)[1])
    else:
        covered = found.sets(0.8).gather(1, y[:, None])
    assert covered.double().mean().item() == pytest.approx(0.8, abs=0.05)


def test_one_set_is_read_once_and_64_rows_can_reject():
    (x, y), net, rows = cases.data(rows=2000), cases.network(), []
    net[0].register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    rgpr.fit(net, validation=(x, y))
    assert 2000 <= sum(rows) < 2100 + 1200  # damaged copies are rehearsed on
    assert (rgpr.fit(net, validation=x[:64]).predict(1e3 * x).p_value <= 0.05).all()
    with pytest.raises(ValueError, match="at least 64 validation rows, and got 63"):
        rgpr.fit(net, validation=x[:63])
    with pytest.raises(ValueError, match="Only some batches have targets"):
        rgpr.fit(net, validation=[{"x": x[:99], "y": y[:99]}, {"x": x[99:]}])


def test_a_head_that_is_sure_of_classes_which_the_data_lack_does_not_mislead(tmp_path):
    centres, net = torch.randn(60, 32).relu(), nn.Sequential(nn.ReLU(), nn.Linear(32, 60))
    net[1].weight.data = functional.normalize(centres) * torch.linspace(3, 4, 60)[:, None]

    def rows(classes):  # the head is surest of the later classes
        return centres[classes] + 0.3 * torch.randn(len(classes), 32)

    given, test, others = (
        rows(torch.arange(300) % 15),
        rows(torch.arange(600) % 15),
        rows(torch.arange(15, 60).repeat(9)),
    )
    model = rgpr.fit(net, validation=given, layers=["features"])
    unit = functional.normalize(given.relu())
    nearest = metrics.auroc(
        *((functional.normalize(x.relu()) @ unit.T).amax(1) for x in (test, others))
    )
    assert (
        metrics.auroc(-model.predict(test).novelty, -model.predict(others).novelty) > nearest - 0.02
    )
    model.save(tmp_path / "model")
    stored = safetensors.torch.load_file(tmp_path / "model")
    loaded = rgpr.load(tmp_path / "model", net)
    assert loaded.predict(test).novelty.equal(model.predict(test).novelty)
    assert not any(len(given) in tensor.shape for tensor in stored.values())
    size = unit.shape[1]
    whitenings = [each.double() for each in stored.values() if each.shape == (size, size)]
    centres = [each.double() for each in stored.values() if each.shape[1:] == (size,)]
    means = torch.cat([each @ whitening.pinverse() for each in centres for whitening in whitenings])
    assert torch.cdist(means, unit.double()).min() < 0.7  # the clusters' centres are among them
    assert torch.cdist(means, unit.double()).min() > 0.05  # none is one row's features
    assert_agrees(model.module()(test), model.predict(test), 1e-3)


@pytest.mark.parametrize("name", ["bert", "vit", "feature map"])
def test_an_encoder_gives_its_pooled_output_as_features(name, tmp_path):
    text = name == "bert"
    net = zoo.network("bert").bert if text else zoo.network("vit")
    net = nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU()) if name == "feature map" else net
    data = [zoo.inputs("bert" if text else "vit", seed=seed) for seed in range(4)]
    model, x = rgpr.fit(net, validation=data[1:], likelihood=None), data[0]
    found = model.predict(x)
    if text:
        states, real = net(**x).last_hidden_state, x["attention_mask"].bool()
        expected = torch.stack([row[mask].mean(0) for row, mask in zip(states, real, strict=True)])
        longer = model.predict(zoo.inputs("bert", 14))
        torch.testing.assert_close(longer.novelty, found.novelty, atol=1e-3, rtol=1e-3)
    else:
        expected = net(x["x"]) if name == "vit" else net(x["x"]).mean((2, 3))
    torch.testing.assert_close(found.mean, expected.double(), atol=1e-5, rtol=1e-5)
    assert list(found.by_tap) == model.layers
    assert list(found.to_frame()) == ["novelty", "p_value", "reason"]
    model.save(tmp_path / "model")
    assert rgpr.load(tmp_path / "model", net).predict(x).p_value.equal(found.p_value)
    assert_agrees(model.module()(*x.values()), found, 1e-3)
    assert list(rgpr.evaluate(model, x, {"same": x}).scores["AUROC, same"]) == ["model", "kNN"]


def test_a_vocabulary_of_outputs_is_refused_before_the_data_are_read():
    batches = iter([torch.randn(64, 2), None])
    with pytest.raises(ValueError, match="50,000 outputs.*limited to 25,000.*likelihood=None"):
        rgpr.fit(nn.Linear(2, 50_000), validation=batches)
    assert list(batches) == [None]
