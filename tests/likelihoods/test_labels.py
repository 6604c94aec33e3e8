"""Several labels, the names of classes, and labels to ignore."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Subset, TensorDataset

import rgpr
from tests import cases
from tests.test_module import assert_agrees

TRUTH = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
NAMES = ["ant", "bee", "cow"]


def tagged(rows):
    x = torch.randn(rows, 4)
    return x, torch.bernoulli((x @ TRUTH - 1).sigmoid())


def overconfident():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.01), nn.Linear(8, 5)).eval()
    net[0].weight.data, net[0].bias.data = torch.cat([torch.eye(4), -torch.eye(4)]), torch.zeros(8)
    net[3].weight.data, net[3].bias.data = 3 * torch.cat([TRUTH, -TRUTH]).T, torch.full((5,), -3.0)
    return net


def test_each_label_is_calibrated_tends_to_a_half_and_is_in_the_set_often_enough(tmp_path):
    net, (x, y) = overconfident(), tagged(6000)
    model = rgpr.fit(net, tagged(1000), tagged(3000), "multilabel", classes=list("abcde"))
    found = model.predict(x)
    assert model.base.temperature == pytest.approx(3, rel=0.15)
    assert (found.probs - (x @ TRUTH - 1).sigmoid()).abs().mean() < 0.02
    assert (model.predict(1e6 * x).probs - 0.5).abs().max() < 1e-3
    assert found.labels.equal(net(x) > 0)
    for level in (0.7, 0.9):
        missed = (y * ~found.sets(level)).sum(1) / y.sum(1).clamp(min=1)
        assert 1 - level - 0.04 < missed.mean() < 1 - level + 0.015  # some rows have no label
        by_label = (y * found.sets(level)).sum(0) / y.sum(0)
        assert by_label.tolist() == pytest.approx([level] * 5, abs=0.045)
    scores = rgpr.evaluate(model, (x, y)).scores
    assert scores["coverage at 90%"]["model"] == pytest.approx(1 - missed.mean().item())
    assert scores["NLL"]["model"] == pytest.approx(
        functional.binary_cross_entropy(found.probs, y.double()).item()
    )
    assert found[:1].to_frame().label[0] == [
        n for n, on in zip("abcde", found.labels[0], strict=True) if on
    ]
    model.save(tmp_path / "model")
    assert rgpr.load(tmp_path / "model", net).predict(x).sets().equal(found.sets())
    assert_agrees(model.module()(x), found)


def test_last_layer_laplace_is_that_of_each_label_alone():
    net, (x, y) = nn.Linear(4, 5).double(), tagged(200)
    found = rgpr.LastLayerLaplace(net, "multilabel", 2.0, "full").fit((x, y)).predict(x)
    for label in range(5):
        one = nn.Linear(4, 1).double()
        one.weight.data, one.bias.data = net.weight.data[[label]], net.bias.data[[label]]
        alone = rgpr.LastLayerLaplace(one, prior_precision=2.0, structure="full").fit(
            (x, y[:, label])
        )
        torch.testing.assert_close(found.probs[:, label], alone.predict(x).probs[:, 1])


@pytest.mark.parametrize(
    "name", ["point", "kron", "linearized", "sampled", "swag", "ensemble", "dropout"]
)
def test_the_papers_rgpr_takes_several_labels_on_every_base_but_the_gps(name):
    model = cases.extended(name, overconfident(), "multilabel", tagged(200)).tune(tagged(200))
    x = tagged(50)[0]
    assert (model.predict(1e12 * x).probs - 0.5).abs().max() < 1e-3
    assert (model.predict(x, "mc", 2000).probs - model.predict(x).probs).abs().mean() < 0.03
    assert model.predict(x).mutual_information.shape == model.predict(x).entropy.shape == (50,)
    with pytest.raises(ValueError, match="Unknown likelihood 'multilabel'"):
        rgpr.gp.BNO(overconfident(), "multilabel")


def test_bad_multi_label_targets_are_named():
    x, y = tagged(50)
    with pytest.raises(ValueError, match=r"shape \(rows, 5\)"):
        rgpr.fit(overconfident(), (x, y.argmax(1)), tagged(50), "multilabel")
    y[7, 2] = 2
    with pytest.raises(ValueError, match="0 or 1: mend row 7"):
        rgpr.fit(overconfident(), (x, y), tagged(50), "multilabel")


@pytest.mark.parametrize(
    ("problem", "likelihood"),
    [("multi_label_classification", "multilabel"), ("regression", "regression")],
)
def test_a_transformers_problem_type_and_names_are_honoured(problem, likelihood):
    sizes = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        num_hidden_layers=1, problem_type=problem, id2label=dict(enumerate(NAMES)), **sizes
    )
    net = transformers.BertForSequenceClassification(config)
    data = {"input_ids": torch.randint(1, 30, (90, 6)), "labels": torch.randint(2, (90, 3)).float()}
    model = rgpr.fit(net, validation=data)
    assert (model.likelihood, model.classes) == (
        likelihood,
        NAMES if problem != "regression" else None,
    )
    with pytest.raises(ValueError, match=f"problem_type.*likelihood='{likelihood}'"):
        rgpr.PointEstimate(net).predict(data)


@pytest.mark.parametrize(
    "kind", [list, np.array, pd.Series, lambda names: pd.Series(names, dtype="category")]
)
def test_targets_may_be_names_which_are_saved_and_shown(kind, tmp_path):
    net, (x, y), train = cases.network(), cases.data(seed=1), cases.data()
    named = x, kind([NAMES[label] for label in y])
    model = rgpr.fit(net, train, named, classes=NAMES)
    cases.assert_same(model.predict(x), rgpr.fit(net, train, (x, y)).predict(x))
    model.save(tmp_path / "model")
    frame = rgpr.load(tmp_path / "model", net).calibrate(named).predict(x).to_frame()
    assert frame.label.tolist() == [NAMES[label] for label in net(x).argmax(1)]
    with pytest.raises(ValueError, match="'cow' is neither.*Did you mean 'cows'"):
        rgpr.fit(net, train, named, classes=["ant", "bee", "cows"])


def test_names_come_from_the_data_set_if_it_has_one_for_each_class():
    data = TensorDataset(*cases.data())
    for data.classes, expected in ((NAMES, NAMES), ([*NAMES, "unused"], None)):
        loader = DataLoader(Subset(data, range(90)), 16)
        assert rgpr.fit(cases.network(), validation=loader).classes == expected
    with pytest.raises(ValueError, match="needs 3 distinct names"):
        rgpr.fit(cases.network(), validation=data, classes=NAMES[:2])


@pytest.mark.parametrize("ignored", [-100, 255])
def test_ignored_rows_count_nowhere(ignored):
    def with_junk(x, y):
        return torch.cat([x, 9 * x]), torch.cat([y, torch.full_like(y, ignored)])

    net, train, validation = cases.network(), cases.data(), cases.data(seed=1)
    options = {} if ignored == -100 else {"ignore_index": ignored}
    found, expected = (
        model.predict(train)
        for model in (
            rgpr.fit(net, with_junk(*train), with_junk(*validation), **options),
            rgpr.fit(net, train, validation),
        )
    )
    cases.assert_same(found, expected, 1e-6)
    assert found.p_value.equal(expected.p_value)


def test_a_regressions_frame_has_each_outputs_interval():
    train, validation = (cases.data("regression", seed=seed) for seed in range(2))
    found = rgpr.fit(cases.network("regression"), train, validation, "regression").predict(train)
    assert found.to_frame(0.8).upper_2.tolist() == found.interval(0.8)[1][:, 2].tolist()
