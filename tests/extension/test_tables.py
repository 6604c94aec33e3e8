"""What `rgpr.fit` must get right on an ordinary table, with no option."""

import functools

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from torch import nn

import rgpr
from rgpr import metrics
from tests.decisions.simulation import trained

KINDS = ["classification", "regression", "multilabel"]


def rows(count, kind="classification", rarity=0.0, width=12, seed=0):
    """Related measurements, two skewed amounts and a category of four, with their targets."""
    torch.manual_seed(seed)
    measured = torch.randn(count, 4) @ torch.randn(4, width) / 2 + 0.6 * torch.randn(count, width)
    dummies = torch.eye(4)[torch.randint(4, [count])]
    x = torch.cat([measured, (torch.randn(count, 2) / 2).exp(), dummies], dim=1)
    x = (x - x.mean(dim=0)) / x.std(dim=0)
    risks = x @ torch.randn(x.shape[1], 3)
    risks = 3 * risks / risks.std(dim=0) - rarity
    labels = torch.bernoulli(risks.sigmoid())
    targets = {"regression": risks[:, :1] + torch.randn(count, 1), "multilabel": labels}
    return x, targets.get(kind, labels[:, 0].long())


@functools.cache
def fitted(kind="classification", rarity=0.0, width=12, labelled=True):
    """The model, its network, and 12,000 test rows."""
    x, y = rows(20_000, kind, rarity, width)
    options = (
        {"loss": nn.functional.binary_cross_entropy_with_logits} if y.shape[1:] == (3,) else {}
    )
    network = trained(x[:4000], y[:4000], y.shape[1] if y.ndim == 2 else 2, **options)
    validation = (x[4000:8000], y[4000:8000]) if labelled else x[4000:8000]
    return rgpr.fit(network, (x[:4000], y[:4000]), validation, kind), network, x[8000:], y[8000:]


def share(flags):
    return torch.as_tensor(flags).double().mean().item()


@pytest.mark.parametrize("width", [12, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_one_wrong_cell_is_caught_and_named_however_many_columns_there_are(kind, width):
    model, _, x, _ = fitted(kind, width=width)
    x, columns = x[:1000], torch.randint(width, [1000])
    found = model.predict(x.scatter(1, columns[:, None], 6 * torch.randn(1000, 1).sign()))
    assert share(model.predict(x).p_value <= 0.05) < 0.08
    assert share(found.p_value <= 0.05) > 0.9
    assert share(found.reason == [f"column: {column}" for column in columns.tolist()]) > 0.8


@pytest.mark.parametrize("kind", KINDS)
def test_doubled_values_and_columns_that_disagree_are_novel(kind):
    model, _, x, _ = fitted(kind)
    usual, mixed = -model.predict(x).novelty, x.gather(0, torch.randint(len(x), x.shape))
    assert metrics.auroc(usual, -model.predict(2 * x).novelty) > 0.9
    precision = torch.linalg.pinv(x.T.cov(), rtol=1e-4)
    mahalanobis = metrics.auroc(*(-(each @ precision * each).sum(dim=1) for each in (x, mixed)))
    assert metrics.auroc(usual, -model.predict(mixed).novelty) > mahalanobis - 0.05


@pytest.mark.parametrize("labelled", [True, False])
def test_a_rare_class_keeps_its_probability_and_its_share(labelled):
    model, _, x, _ = fitted(rarity=6.5, labelled=labelled)
    ours, tempered = (each.predict(x).probs[:, 1] for each in (model, model.base))
    likeliest = tempered.topk(50).indices
    assert ours[likeliest].mean() > tempered[likeliest].mean() - 0.06
    assert ours.sum() / tempered.sum() == pytest.approx(1, abs=0.1)
    assert model.predict(1000 * x).confidence.max() < 0.6


def test_a_rare_class_is_spared_but_its_wrong_cells_are_not():
    model, _, x, y = fitted(rarity=6.5)
    assert share(model.predict(x[y == 1]).p_value <= 0.05) < 0.2  # it has 60 held-out rows
    wrong = x[y == 1].index_fill(1, torch.tensor(3), 6.0)
    assert share(model.predict(wrong).p_value <= 0.05) > 0.9


@pytest.mark.parametrize("kind", ["classification", "multilabel"])
def test_a_class_that_only_the_validation_rows_lack_keeps_its_probability(kind):
    x, y = rows(6000, "multilabel")
    y = y if kind == "multilabel" else y[:, :2].sum(dim=1).long()
    has_it = y[:, 2] == 1 if kind == "multilabel" else y == 2
    options = {"loss": nn.functional.binary_cross_entropy_with_logits} if y.ndim == 2 else {}
    network, kept = trained(x[:2000], y[:2000], 3, **options), ~has_it
    kept[:2000] = False
    model = rgpr.fit(network, (x[:2000], y[:2000]), (x[kept], y[kept]), kind)
    own = rgpr.PointEstimate(network, kind).predict(x[has_it]).probs[:, 2].mean()
    assert model.predict(x[has_it]).probs[:, 2].mean() > own - 0.12


def test_no_row_is_accepted_that_the_p_value_rejects_at_one_percent():
    model, _, x, _ = fitted()
    found = model.predict(torch.cat([x, 1.3 * x]))
    strange = found.p_value <= 0.01
    assert (found.confidence[strange] > 0.95).sum() > 100
    assert not found.accept(0.1)[strange].any()
    assert share(found.accept(0.1)[: len(x)]) > 0.5


DRIFTS = {
    "column: 2": lambda x, y: x[:500].index_fill(1, torch.tensor(2), 0),
    "columns together": lambda x, y: x[:500] * torch.tensor([0.7] * 12 + [1.0] * 6),
    "classes": lambda x, y: torch.cat([x[y == 0][:100], x[y == 1][:400]]),
    "extremes": lambda x, y: torch.cat([100 * x[:5], x[5:200]]),
}


@pytest.mark.parametrize("monitor", DRIFTS)
def test_drift_names_the_monitor(monitor):
    model, _, x, y = fitted()
    found = model.predict(DRIFTS[monitor](x, y))
    assert found.drift == min(found.drift_by.values()) <= found.drift_by[monitor] < 0.01
    assert model.predict(x[:500]).drift > 0.01


@pytest.mark.parametrize(("held", "new"), [(40, 400), (400, 3), (200, 200)])
def test_false_alarms_of_all_monitors_together_keep_the_level_over_many_held_out_sets(held, new):
    _, network, x, _ = fitted()
    model, found = rgpr.fit(network, x[:1000], x[1000:2000]), []
    for _ in range(150):
        order = 2000 + torch.randperm(10_000)
        found.append(model.calibrate(x[order[:held]]).predict(x[order[-new:]]).drift)
    assert share(torch.tensor(found) <= 0.1) <= 0.1
    assert min(found) < 0.5


def test_columns_and_classes_go_by_name_in_the_frame_the_file_and_the_figures(tmp_path):
    _, network, x, y = fitted()
    names = ["age", r"$\cost{$", *map(str, range(2, 18))]
    table = pd.DataFrame(x.numpy(), columns=names, index=range(7, 12_007))
    parts = (table[:1000], y[:1000]), (table[1000:2000], y[1000:2000])
    rgpr.fit(network, *parts, classes=["good", "bad"]).save(tmp_path / "model")
    new = table[2000:2300].copy()
    new.iloc[4, 0], new.iloc[9, 1], new["5"] = 50, -50, 0.0
    found = rgpr.load(tmp_path / "model", network).predict(new[names[::-1]])
    frame = found.to_frame()
    assert frame.reason[[2011, 2016]].tolist() == ["column: age", r"column: $\cost{$"]
    assert frame.prob_bad.tolist() == found.probs[:, 1].tolist()
    assert frame["set"].map(lambda kept: "bad" in kept).tolist() == found.sets()[:, 1].tolist()
    assert found[4].reason.tolist() == ["column: age"]

    reasons, drift = rgpr.plots.reasons(found, 0.01), rgpr.plots.drift(found)
    assert r"column: $\cost{$" in [label.get_text() for label in reasons.get_yticklabels()]
    assert {"row 4", "row 9"} <= {text.get_text() for text in reasons.texts}
    assert sum(bar.get_width() for bar in reasons.patches) == (found.p_value <= 0.01).sum()
    assert drift.get_yticklabels()[0].get_text() == "column: 5"
    for ax in (reasons, drift):
        ax.figure.savefig(tmp_path / "figure.png")
        plt.close(ax.figure)


def test_repeats_that_differ_by_rounding_do_not_set_the_scale():
    _, network, x, _ = fitted()
    idle = x[:2].repeat(500, 1) * (1 + 1e-6 * torch.randn(1000, 18))
    once, often = (
        rgpr.fit(network, x[2:2000], torch.cat([x[2000:2600], idle[:copies]])).predict(x[3000:4000])
        for copies in (2, 1000)
    )
    assert (once.by_tap["input"] - often.by_tap["input"]).abs().median() < 0.2
