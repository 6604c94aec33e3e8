"""`accept` keeps its budget of errors, and `drift` its level of false alarms."""

import pytest
import torch

import rgpr
from tests import cases
from tests.decisions.simulation import calibrated, classes, with_novelty
from tests.intake.test_positions import Segmenter, scenes

EVEN = [1.0, 1.0, 1.0]


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("rows", "sharpness", "least"), [(100, 1, 0), (1000, 1, 0.5), (1000, 3, 0.4)]
)
def test_the_budget_holds_with_the_stated_probability(rows, sharpness, least, ties):
    (logits, labels), errors, shares = classes(30_000, EVEN, 2, ties), [], []
    wrong = logits.argmax(dim=1) != labels
    for _ in range(120):
        held, targets = classes(rows, EVEN, 2, ties)
        model = calibrated(sharpness * held, targets)
        accepted = model.predict(sharpness * logits, batch_size=30_000).accept(0.05)
        errors.append(wrong[accepted].sum() / max(accepted.sum(), 1))
        shares.append(accepted.double().mean())
    assert wrong.double().mean() > 0.12
    assert (torch.stack(errors) > 0.05).double().mean() <= 0.1
    assert torch.stack(shares).mean() >= least


def test_nothing_is_accepted_if_the_budget_cannot_be_met():
    logits, labels = 9 * torch.randn(2000, 3), torch.randint(3, (2000,))
    assert not calibrated(logits, labels).predict(logits).accept(0.2).any()


def test_too_few_rows_are_refused_with_the_number_that_is_enough():
    logits, labels = 20 * torch.eye(3).repeat(26, 1), torch.arange(78) % 3
    few = calibrated(logits[1:], labels[1:]).predict(logits)
    with pytest.raises(ValueError, match="0.05 needs at least 78 held-out rows.*on 77"):
        few.accept(0.05)
    with pytest.raises(ValueError, match="such as 0.05, not 5"):
        few.accept(5)
    assert calibrated(logits, labels).predict(logits).accept(0.05).all()


def test_far_inputs_are_never_accepted_even_if_all_others_are():
    train, validation, (x, _) = (cases.data(rows=400, seed=seed) for seed in range(3))
    validation[0][0] = -9999
    for seed in range(3):
        model = rgpr.fit(cases.network(), train, validation, seed=seed)
        assert model.predict(x).accept(0.6).double().mean() > 0.95
        assert not any(model.predict(scale * x).accept(0.6).any() for scale in (100, 1e6, 1e30))
    with pytest.raises(RuntimeError, match="base method alone"):
        model.base.calibrate(validation).predict(x).accept(0.6)


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(("held", "new"), [(20, 1), (20, 5000), (200, 30)])
def test_false_alarms_keep_their_level_however_large_the_batch(held, new, ties):
    def logits(rows, shift=0.0):
        novelty = torch.randn(rows).round(decimals=9 * (not ties)) + shift
        return with_novelty(torch.zeros(rows).long(), novelty, 2)

    def drift(shift=0.0):
        rounded = logits(new, shift) * (1 + 1e-7)
        return calibrated(logits(held)).predict(rounded, batch_size=new).drift

    found = torch.tensor([drift() for _ in range(600 if new == 1 else 300)])
    assert (found <= 0.1).double().mean() < 0.14
    assert (found <= 0.5).double().mean() > 0.25
    assert new == 1 or drift(2.0) <= 0.05


def test_drift_notices_a_few_strange_rows_and_its_novelty_ignores_a_calmer_batch():
    train, validation, (x, _) = (cases.data(rows=1000, seed=seed) for seed in range(3))
    model = rgpr.fit(cases.network(), train, validation)
    found = model.predict(x)
    assert found.drift > 0.05
    assert found[found.novelty < found.novelty.median()].drift_by["novelty"] > 0.9
    assert model.predict(torch.cat([x[:850], 9 * x[850:]])).drift < 0.01
    assert model.predict(9 * x).drift < 1e-10
    with pytest.raises(ValueError, match="without rows"):
        _ = found[:0].drift


def test_positions_without_a_label_do_not_look_like_drift():
    def framed(rows):
        x, y = scenes(net, rows)
        x[:, :, :4], y[:, :4] = 3 * x[:, :, :4], 255  # strange, and never labelled
        return x, y

    net = Segmenter()
    model = rgpr.fit(net, framed(50), framed(200), ignore_index=255)
    x = framed(100)[0]
    assert model.predict(x).drift > 0.02
    assert model.predict(3 * x).drift < 0.01
    assert model.predict(x).accept(0.3).shape == (100, 12, 16)
