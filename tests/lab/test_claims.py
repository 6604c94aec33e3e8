import json

import pandas as pd
import pytest

from rgpr_lab import claims, results
from rgpr_lab.claims import findings, markup
from rgpr_lab.claims.causes import CAUSES
from rgpr_lab.claims.tally import Tally
from rgpr_lab.claims.verdicts import Judged, Outcome, settings
from rgpr_lab.data.datasets import TITLES
from rgpr_lab.data.outliers import paper_table
from rgpr_lab.runner.notebooks.catalogue import notebooks


def run(profile="cpu", seed=0, deeper=0.31, **more):
    """Fig. 3 of the poster, whose rule lets a deeper GP err 2 points more than one layer."""
    parameters = json.dumps({"profile": profile, "seed": seed, "dataset": "cifar10", **more})
    shared = {"notebook": "deep_gp_and_sorf", "experiment": "Fig. 3", "method": "", "metric": "ERR"}
    shared |= {"parameters": parameters, "data": "some data", "network": "a network"}
    shared |= {"variant": "alone"}
    return pd.DataFrame(shared | {"x": [1.0, 2.0], "value": [0.3, deeper]})


def detection(alone, tuned, seed=0, dataset="svhn"):
    """The paper has a gain of more than a point on the DenseNet for SVHN, and ties in Table 6."""
    architecture = {"mnist": "lenet", "svhn": "densenet121"}.get(dataset, "resnet18")
    given = {"profile": "cpu", "seed": seed, "dataset": dataset, "architecture": architecture}
    shared = {"notebook": "ood_detection", "experiment": "detection", "metric": "AUROC"}
    shared |= {"parameters": json.dumps(given), "data": "data", "network": "net", "method": "LLL"}
    sets = results.published(paper_table(dataset, architecture), dataset).inputs.unique()
    return pd.concat(
        pd.DataFrame(shared | {"variant": variant, "inputs": sets, "value": value})
        for variant, value in {"alone": alone, "RGPR, tuned": tuned}.items()
    ).reset_index()


def outcomes(item, *runs):
    found = claims.scoreboard(runs, runs[0].notebook.iloc[0] if runs else "deep_gp_and_sorf")
    return next(judged.outcomes for judged in found if judged.claim.item == item)


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([], "not run"),
        ([run()], "the direction agrees"),
        ([run(deeper=0.33)], "differs"),
        ([run("quick")], "not comparable"),
        ([run("quick"), run("paper", deeper=0.4), run("cpu")], "differs"),
        ([run(), run(training="paper", deeper=0.4)], "differs"),
    ],
)
def test_a_verdict_follows_the_rule_on_the_largest_run_and_never_rewards_a_stand_in(runs, verdict):
    assert outcomes("Fig. 3", *runs)[0].verdict == verdict


@pytest.mark.parametrize(("ece", "verdict"), [(0.009, "met"), (0.011, "missed")])
def test_the_aim_is_judged_at_the_keep_that_validation_chose(ece, verdict):
    given = {"profile": "cpu", "seed": 0, "dataset": "mnist", "architecture": "shallow"}
    rows = pd.DataFrame(
        [
            ("keep", "", 0.5, "MNLL", 0.05),
            ("keep", "", 0.8, "MNLL", 0.03),
            ("Fig. 1", "alone", 100, "ECE", 0.02 - ece),
            ("Fig. 1", "chosen keep 0.8", 100, "ECE", ece),
            ("bootstrap", "chosen keep 0.8", 100, "ECE", 0.002),
        ],
        columns=["experiment", "variant", "x", "metric", "value"],
    ).assign(notebook="cnn_gp_calibration", method="CNN+GP (SORF)", data="data", network="net")
    (found,) = outcomes("A chosen keep on MNIST", rows.assign(parameters=json.dumps(given)))
    assert found.verdict == verdict


@pytest.mark.parametrize("worse", [None, "ERR", "MNLL", "ECE"])
def test_the_cnn_gp_that_validation_chose_must_meet_all_three_aims(worse):
    given = {"profile": "cpu", "seed": 0, "dataset": "cifar10", "architecture": "deep"}
    good = {"ERR": 0.19, "MNLL": 0.55, "ECE": 0.019}
    rows = [
        ("keep", "CNN+GP (RF)", "", 0.8, "MNLL", 0.6),
        ("keep", "CNN+GP (SORF)", "", 0.95, "MNLL", 0.5),
        ("Fig. 1", "CNN", "alone", 100, "ERR", 0.2),
        ("Fig. 1", "Temperature", "alone", 100, "MNLL", 0.6),
    ]
    for metric, value in good.items():
        scored = value * (1.2 if metric == worse else 1)
        rows.append(("Fig. 1", "CNN+GP (SORF)", "chosen keep 0.95", 100, metric, scored))
        rows.append(("Fig. 1", "CNN+GP (RF)", "chosen keep 0.8", 100, metric, value / 2))
    rows = pd.DataFrame(rows, columns=["experiment", "method", "variant", "x", "metric", "value"])
    rows = rows.assign(notebook="cnn_gp_calibration", data="data", network="net")
    found, _ = outcomes("A chosen keep on CIFAR", rows.assign(parameters=json.dumps(given)))
    assert found.verdict == ("missed" if worse else "met")


def test_seeds_are_averaged_before_the_rule_is_applied():
    runs = settings(pd.concat([run(deeper=0.33), run(seed=1, deeper=0.29)]))
    (found,) = outcomes("Fig. 3", *runs)
    assert found.verdict == "the direction agrees"
    assert [text.split() for text in found.numbers.ours] == [["30.0", "%"], ["31.0", "%"]]
    assert (found.scale, found.seeds) == ("cpu run: some data; a network", 2)


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([0.1], "the direction agrees"),
        ([0.001], "inconclusive"),
        ([-0.001], "inconclusive"),
        ([-0.1], "differs"),
        ([0.05, 0.06, 0.07], "the direction agrees"),
        ([-0.08, 0.06, 0.2], "inconclusive"),
    ],
)
def test_an_effect_must_be_larger_than_its_noise_and_says_nothing_of_the_values(gains, verdict):
    rows = pd.concat(detection(0.5, 0.5 + gain, seed) for seed, gain in enumerate(gains))
    assert outcomes("Table 7, the effect", *settings(rows))[1].verdict == verdict
    assert outcomes("Table 7, the values", *settings(rows))[1].verdict == "differs"


@pytest.mark.parametrize("tuned", [0.3, 0.9])
@pytest.mark.parametrize("dataset", ["mnist", "cifar100"])  # on MNIST it is exactly one point
def test_nothing_differs_from_a_tie_in_the_paper(dataset, tuned):
    found = outcomes("Table 6, the effect", detection(0.6, tuned, dataset=dataset))
    assert {each.verdict for each in found} == {"not run", "inconclusive"}


@pytest.mark.parametrize(("profile", "best"), [("cpu", "densenet100"), ("paper", "densenet121")])
def test_a_claim_is_judged_on_the_best_trained_network_of_its_kind(profile, best):
    runs = []
    for name in ("densenet121", "densenet100", "resnet56"):
        given = {"profile": profile, "dataset": "svhn", "architecture": name}
        runs.append(detection(0.5, 0.6).assign(parameters=json.dumps(given), network=name))
    for order in (runs, runs[::-1]):
        assert outcomes("Table 7, the effect", *order)[1].scale.endswith(best)


@pytest.mark.parametrize(
    ("ends", "verdict"),
    [((-0.01, 0.0), "met"), ((-0.03, -0.01), "inconclusive"), ((-0.05, -0.03), "missed")],
)
def test_an_interval_across_the_bound_is_a_tie(ends, verdict):
    rows = pd.DataFrame(
        [
            ("by harm", "rgpr.fit", "", "ECE", 0.05),
            ("by harm", "Temperature", "", "ECE", 0.03),
            ("lead", "Temperature", "ECE", "lower", ends[0]),
            ("lead", "Temperature", "ECE", "upper", ends[1]),
        ],
        columns=["experiment", "method", "variant", "metric", "value"],
    ).assign(notebook="dataset_shift", inputs="harmless", data="data", network="net")
    rows["parameters"] = json.dumps({"profile": "cpu", "dataset": "mnist"})
    assert outcomes("rgpr.fit under harmless shifts", rows)[0].verdict == verdict


def test_a_claim_has_the_verdict_of_its_weakest_case():
    def judged(*verdicts):
        return Judged(claims.CLAIMS[-1], [Outcome("", "", verdict) for verdict in verdicts])

    assert judged("met", "inconclusive").verdict == judged("inconclusive", "met").verdict
    board = [
        judged("met", "inconclusive"),
        judged("met", "not run"),
        judged("inconclusive", "missed"),
    ]
    tally = Tally(board)
    assert (tally.unsettled, tally.held, tally.failed) == tuple([each] for each in board)


def test_a_case_is_named_after_data_that_its_rule_has_used(board):
    named = [
        (TITLES[case["dataset"]], outcome.scale)
        for claim, found in board
        for case, outcome in zip(claim.cases, found, strict=True)
        if outcome.seeds and case.get("dataset") in TITLES and not claim.synthetic
    ]
    assert named
    assert not [(title, scale) for title, scale in named if title not in scale]


def test_the_scale_names_only_what_the_rule_has_used():
    other = run().assign(experiment="speed", data="other data", network="another network")
    assert "other" not in outcomes("Fig. 3", pd.concat([other, run()], ignore_index=True))[0].scale


@pytest.fixture(scope="module")
def recorded():
    runs = [run for name in notebooks() for run in results.recorded(name)]
    assert runs
    return runs


@pytest.fixture(scope="module")
def board(recorded):
    return claims.scoreboard(recorded)


def test_only_lsun_lacks_a_recorded_run(board):
    absent = [
        (claim.item, outcome.case)
        for claim, found in board
        for outcome in found
        if outcome.verdict == "not run" and not claim.synthetic and "LSUN" not in claim.item
    ]
    assert absent == []


def test_exactly_the_claims_that_differ_say_why_or_that_nobody_knows(board):
    board = [judged for judged in board if not judged.claim.synthetic]
    differing = [judged for judged in board if judged.verdict == findings.DIFFERS]
    assert differing == [judged for judged in board if "Why" in markup.evidence(judged)]
    synthetic = {(claim.source, claim.item) for claim in claims.CLAIMS if claim.synthetic}
    assert set(CAUSES) - synthetic == {(j.claim.source, j.claim.item) for j in differing}


def test_every_case_has_an_anchor_of_its_own(board):
    anchors = [each.anchor for judged in board for each in judged.outcomes]
    anchors += [claim.anchor for claim in claims.CLAIMS]
    assert len(set(anchors)) == len(anchors)


def test_measurements_that_are_not_numbers_satisfy_no_rule(recorded):
    board = claims.scoreboard([run.assign(value=float("nan")) for run in recorded])
    found = {outcome.verdict for judged in board for outcome in judged.outcomes}
    assert found == {findings.DIFFERS, findings.MISSED, findings.NOT_COMPARABLE, findings.NOT_RUN}


@pytest.mark.slow
def test_no_verdict_turns_on_rounding(recorded, monkeypatch):
    def verdicts(ours, theirs):
        def read(*given, **options):
            return (frame := published(*given, **options)).assign(value=frame.value * (1 + theirs))

        monkeypatch.setattr(pd, "read_csv", read)
        board = claims.scoreboard([run.assign(value=run.value * (1 + ours)) for run in recorded])
        return [(claim.item, each.case, each.verdict) for claim, found in board for each in found]

    published = pd.read_csv
    assert verdicts(1e-12, -1e-12) == verdicts(-1e-12, 1e-12)
