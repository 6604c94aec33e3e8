"""From a distribution over the outputs to the columns of a prediction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rgpr._core.precision import result
from rgpr._passes.data.schema import Schema
from rgpr.decisions.conformal import Conformal
from rgpr.likelihoods import Likelihood
from rgpr.likelihoods.information import Information
from rgpr.likelihoods.outputs import Outputs
from rgpr.prediction import Prediction, error_std


class Answer(NamedTuple):
    """A model's distribution over the outputs of one batch."""

    outputs: Outputs  # the base method's
    variance: Tensor  # (n, outputs), with the residual
    residual: tuple[Tensor, Tensor] | None = None  # (n, 1), and the same in each output's unit
    by_tap: tuple[Tensor, Mapping[str, int]] | None = None  # (n, k), and each tap's column
    novelty: Tensor | None = None  # (n,), if the model has a score of its own
    noise_scale: Tensor | None = None  # (n, outputs), if a regression's noise follows the input

    def columns(
        self,
        family: Likelihood,
        noise: Tensor | None,
        limit: float | None,
        samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """The mean, the variance, any probabilities and the novelty, for `predict` and `module`.

        Args:
            family: The likelihood.
            noise: Of a regression.
            limit: The variance of a row that has overflowed, or None if no row has.
            samples: For a sampled link.
            generator: Likewise.
        """
        mean, variance = self.outputs.mean, self.variance
        residual = None if self.residual is None else self.residual[0]
        probs = family.probs(self.outputs, residual, samples, generator)
        novelty = None if self.novelty is None else result(self.novelty).to(variance.dtype)
        if limit is not None:  # such a row gets what an ever farther input would tend to
            lost = (mean - mean).sum(dim=1, keepdim=True)  # NaN if a mean is not finite, and else 0
            mean, variance = mean.nan_to_num(0, 0, 0), (variance + lost).nan_to_num(limit, limit)
            probs = None if probs is None else (probs + lost).nan_to_num(1 / probs.shape[1])
            novelty = None if novelty is None else novelty + lost.squeeze(1)
        novelty = family.doubt(probs, variance, noise) if novelty is None else novelty
        if limit is not None and novelty is not None:
            novelty = novelty.nan_to_num(limit, limit)
        found = {"mean": mean, "variance": variance, "probs": probs, "novelty": novelty}
        return {name: column for name, column in found.items() if column is not None}

    def decisions(
        self,
        family: Likelihood,
        columns: dict[str, Tensor],
        noise: Tensor | None,
        thresholds: Tensor,
    ) -> dict[str, Tensor]:
        """For `module`, the further columns that a prediction works out when it is asked."""
        if noise is not None:
            half = thresholds * error_std(columns["variance"], noise, self.noise_scale)
            return {"lower": columns["mean"] - half, "upper": columns["mean"] + half}
        probs, labels = columns["probs"], self.own_labels(family)
        labels = family.labels(probs) if labels is None else labels
        confidence = family.confidence(probs, labels)
        return {"labels": labels, "confidence": confidence, "sets": -probs <= thresholds}

    def own_labels(self, family: Likelihood) -> Tensor | None:
        """The network's own labels, if a bias may have made others more probable."""
        if (logits := self.outputs._unbiased) is None:
            return None
        return logits > 0 if (predicted := family.predicted(logits)) is None else predicted

    def prediction(
        self,
        columns: dict[str, Tensor],
        schema: Schema,
        noise: Tensor | None,
        scores: Conformal | str,
    ) -> Prediction:
        """With all else that a prediction has. `scores` may instead say why there are none."""
        mean = columns["mean"].contiguous()
        if schema.outputs not in (None, mean.shape[1]):
            raise ValueError(
                f"The network gives {mean.shape[1]} outputs for these inputs, and gave "
                f"{schema.outputs} before. Pass inputs of the shape that the model was fitted on."
            )
        residual, added = self.residual or (mean.new_zeros(len(mean), 1),) * 2
        each, shown = self.by_tap or (residual[:, :0], {})
        rest = torch.cat([residual, result(each)], dim=1).nan_to_num(torch.inf, torch.inf)
        residual, *by_tap = rest.T.contiguous().unbind()
        information, spread = Information.of(schema.family, self.outputs, added, noise)
        return Prediction(
            mean,
            columns["variance"].contiguous(),
            residual,
            columns.get("probs"),
            noise,
            {name: by_tap[column] for name, column in shown.items()},
            columns.get("novelty"),
            scores,
            information,
            (spread, added),
            _family=schema.family,
            _classes=schema.classes,
            _labels=self.own_labels(schema.family),
            _noise_scale=self.noise_scale,
        )
