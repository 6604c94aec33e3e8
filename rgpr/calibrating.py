"""From the prediction for held-out rows to all that a model keeps of them."""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._passes import positions
from rgpr.decisions import by_class, conformal
from rgpr.decisions.conformal import Conformal
from rgpr.prediction import Prediction


def calibration(
    found: Prediction, targets: Tensor | None, owners: Tensor, *, ignored: int, detects: bool
) -> Conformal:
    """The scores behind every decision that these rows allow.

    Args:
        found: For the held-out rows. An input's positions stand together, in a random order.
        targets: Of those rows, if they have any.
        owners: The input that each belongs to.
        ignored: The label of positions that count only for the drift.
        detects: Whether the model's novelty is sure to be high far from the data.
    """
    if targets is None and not detects:
        raise ValueError("A base method alone has no p-values, so calibrate() needs targets.")
    by_input, family = positions.mean_by_input(found.novelty, owners), found._family
    if targets is not None and family.HAS_CLASSES and (targets == ignored).any():
        found, targets, owners = (each[targets != ignored] for each in (found, targets, owners))  # type: ignore[assignment]
    assert isinstance(owners, Tensor)
    kept = {"inputs": torch.tensor(float(len(owners.unique())), dtype=torch.float64)}
    if detects and kept["inputs"] >= conformal.FEWEST_ROWS:
        kept |= conformal.of_novelty(found.novelty, owners)
        kept["novelty_by_input"] = by_input.sort().values
    if targets is None:
        return Conformal(kept)
    spread = found._error_std if family.HAS_NOISE else None
    scores, classes, rows = family.nonconformity(targets, found.mean, spread, found._probs)
    kept |= conformal.of_nonconformity(scores, classes, owners[rows]) if len(rows) else {}
    if detects and family.HAS_LOGITS:
        kept |= _for_acceptance(found, targets, owners)
    if "novelty" in kept and family.HAS_CLASSES:
        p_values, size = Conformal(kept).p_values(found.novelty, found.mean), found.probs.shape[1]
        for number, rows in enumerate(by_class.strange_groups(p_values, targets, owners, size)):
            region = by_class.region(found.mean[rows], found.novelty[rows], owners[rows])
            kept |= {f"group{number}_{name}": tensor for name, tensor in region.items()}
    return Conformal(kept)


def _for_acceptance(found: Prediction, targets: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """One position of each input, since they must be independent. The strangest sets a limit."""
    rows = (positions.places(owners) == 0).nonzero()[:, 0]
    rows = rows[found.novelty[rows].argsort()]
    wrong = (found.labels != targets).reshape(len(targets), -1).any(dim=1)
    confidence, order = found.confidence[rows[:-1]].sort()
    strangest = found.novelty[rows[-1]]
    return {"confidence": confidence, "mistakes": wrong[rows[:-1]][order], "strangest": strangest}
