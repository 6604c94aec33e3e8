"""The paper's own training, in a profile that is otherwise small."""

import pytest

from rgpr_lab import profiles, results, settings


def test_the_papers_training_changes_the_classifier_and_swag_and_nothing_else(tmp_path):
    given = {"profile": "cpu", "device": "cpu", "seed": 3, "training": "paper"}
    mixed = results.Run("far_away", str(tmp_path), **given).profile
    small, full = profiles.named("cpu"), profiles.named("paper")
    assert mixed.classifier("mnist", seed=3) == full.recipe("mnist", seed=3)
    changed = {name for name, value in vars(mixed).items() if value != getattr(small, name)}
    assert changed == {"training", "swag_epochs", "snapshots_per_epoch", "statistics_batches"}
    assert mixed.swag_epochs == 50


@pytest.mark.parametrize("given", [{"architecture": "resnet20"}, {"own_network": "models.py:load"}])
def test_a_network_that_comes_trained_cannot_be_trained_as_in_the_paper(given):
    values = {"profile": "cpu", "dataset": "cifar10", **given}
    settings.check("far_away", values, here=False)
    with pytest.raises(ValueError, match="leave training at auto"):
        settings.check("far_away", values | {"training": "paper"}, here=False)
