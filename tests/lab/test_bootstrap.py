import pytest
import torch

from rgpr import metrics
from rgpr_lab.methods import bootstrap


def test_the_interval_of_a_lead_is_paired_and_holds_the_lead():
    def scores(shift):
        shared = torch.randn(500) + shift
        return {"ours": shared, "same": 2 * shared, "worse": (shared + torch.randn(500)).round()}

    inliers, outliers = scores(0), [scores(1), scores(2)]
    intervals = bootstrap.auroc_leads(inliers, outliers, 0)
    ours, worse = (
        sum(metrics.auroc(-inliers[name], -each[name]) for each in outliers) / 2
        for name in ("ours", "worse")
    )
    assert intervals["same"] == [0, 0]
    lower, upper = intervals["worse"]
    assert 0 < lower < ours - worse < upper < lower + 0.05


def test_several_fits_are_averaged():
    good, poor = ({"ours": torch.randn(400) + shift, "other": torch.zeros(400)} for shift in (9, 0))
    usual = {name: torch.stack([each, each]) for name, each in poor.items()}
    strange = {name: torch.stack([good[name], poor[name]]) for name in good}
    lower, upper = bootstrap.auroc_leads(usual, [strange], 0)["other"]
    assert lower < (1 + 0.5) / 2 - 0.5 < upper < lower + 0.06


@pytest.mark.parametrize(("name", "score"), [("NLL", metrics.nll), ("ECE", metrics.ece)])
def test_a_lead_in_calibration_is_that_of_the_metrics_and_copies_do_not_narrow_it(name, score):
    logits = 2 * torch.randn(1, 4000, 5)
    probs = {"right": logits.softmax(2), "too sure": (3 * logits).softmax(2)}
    labels = torch.multinomial(probs["right"][0], 1).T
    lower, upper = bootstrap.calibration_leads(probs, labels, 0)[name]["too sure"]
    lead = score(probs["too sure"][0], labels[0]) - score(probs["right"][0], labels[0])
    assert 0.7 * lead < lower < lead < upper < 1.3 * lead
    copies = {method: each.expand(9, -1, -1) for method, each in probs.items()}
    again = bootstrap.calibration_leads(copies, labels.expand(9, -1), 0)[name]["too sure"]
    assert again == pytest.approx([lower, upper], rel=1e-4)


def test_copies_of_a_position_within_its_input_do_not_narrow_the_interval():
    strange = torch.arange(1000) % 2 == 1
    ours = torch.randn(1000) + 2 * strange
    novelty = {"ours": ours, "worse": (ours + 2 * torch.randn(1000)).round()}
    copies = {name: each.repeat(20) for name, each in novelty.items()}
    owners = torch.arange(1000).repeat(20)
    found = bootstrap.auroc_leads_by_input(copies, strange.repeat(20), owners, 0)["worse"]
    sides = [{name: each[rows] for name, each in novelty.items()} for rows in (~strange, strange)]
    assert found == pytest.approx(bootstrap.auroc_leads(sides[0], sides[1:], 0)["worse"], abs=0.007)


def test_the_interval_of_a_mean_is_two_standard_errors_of_the_differences():
    shared, gain = 100 * torch.randn(400), 1 + torch.randn(400)
    found = bootstrap.mean_leads({"ours": shared + gain, "other": shared}, 0)["other"]
    expected = gain.mean() + torch.tensor([-1.96, 1.96]) * gain.std() / 20
    assert found == pytest.approx(expected.tolist(), abs=0.025)
