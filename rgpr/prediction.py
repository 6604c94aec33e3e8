"""A model's answer: its distribution, how novel each input is, and decisions at a stated level."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rgpr._core.extras import require
from rgpr.decisions.conformal import FEWEST_ROWS, Conformal
from rgpr.likelihoods import LIKELIHOODS, Likelihood
from rgpr.likelihoods.information import Information

UNCALIBRATED = "call model.calibrate(held_out), and predict again"
_BY_ROW = ("mean", "variance", "residual_variance", "_probs", "_novelty", "_valid")


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's answer for n inputs. It has a length, and can be indexed by rows.

    Every tensor is on the CPU, and float64 unless it holds labels. If the network gives outputs at
    many positions, their axes follow the rows in every shape below.

    Attributes:
        mean: The mean of the outputs (logits, for a classifier), (n, outputs).
        variance: Their variance, including the residual, (n, outputs).
        residual_variance: What RGPR added to each output, (n,); zero for a base method. A
            regression shares it out in each output's own unit, and this is the mean over them.
        by_tap: How strange each input looks at each of RGPR's taps, {name: (n,)}. With radial taps
            0 is a typical inlier, and 1 is exceeded by a sixth of them. Otherwise it is that
            tap's part of `residual_variance`.

    Examples:
        >>> prediction = model.predict(x)
        >>> len(prediction[prediction.p_value > 0.05]) > 270  # the accepted rows, of 300
        True
    """

    mean: Tensor
    variance: Tensor
    residual_variance: Tensor
    _probs: Tensor | None = field(default=None, repr=False)
    _noise_std: Tensor | None = field(default=None, repr=False)
    by_tap: dict[str, Tensor] = field(default_factory=dict, repr=False)
    _novelty: Tensor | None = field(default=None, repr=False)
    _calibration: Conformal | str = field(default=UNCALIBRATED, repr=False)  # or why there is none
    _information: tuple[Information, ...] = field(default=(), repr=False)  # of each batch
    _rows: Tensor | None = field(default=None, repr=False)  # among those batches; None for all
    _family: Likelihood = field(default=LIKELIHOODS["classification"], repr=False)
    _classes: list[str] | None = field(default=None, repr=False)
    _valid: Tensor | None = field(default=None, repr=False)

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.mean)

    def __getitem__(self, rows: Any) -> Prediction:
        """Some rows, by a slice, their numbers or a mask. One number gives a length of 1."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        index = torch.arange(len(self), device="cpu")[rows].reshape(-1)
        rows = index if self._rows is None else self._rows[index]
        return self._mapped(lambda tensor: tensor[index], _rows=rows)

    @property
    def probs(self) -> Tensor:
        """Class probabilities, (n, classes); a single logit gives two columns."""
        if self._probs is None:
            raise AttributeError(
                "A regression has no probabilities: use mean, std and noise_std. Nor has an "
                "encoder: use novelty."
            )
        return self._probs

    @property
    def labels(self) -> Tensor:
        """The most probable class, (n,). Of several labels, whether each applies, (n, labels)."""
        return self._family.labels(self.probs)

    @property
    def confidence(self) -> Tensor:
        """The largest probability, (n,). Of several labels, that of the least certain one."""
        return self._family.confidence(self.probs)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the probabilities in nats, (n,)."""
        return self._family.entropy(self.probs)

    @property
    def valid(self) -> Tensor:
        """False at the positions where there is only padding, (n,)."""
        whole = torch.ones_like(self.residual_variance, dtype=torch.bool)
        return whole if self._valid is None else self._valid

    @property
    def mutual_information(self) -> Tensor:
        """The part of the uncertainty that is the model's and not the data's, in nats, (n,).

        It comes from the outputs' full covariance or their samples, with the residual. For a
        classifier that takes 1,000 draws, unless the base has samples and there is no residual.
        """
        if not self._information:
            raise AttributeError("Only a model's own predictions have a mutual information.")
        found = _padded([each.value() for each in self._information])
        return found if self._rows is None else found[self._rows]

    @property
    def std(self) -> Tensor:
        """The standard deviation of the regression function, without the noise, (n, outputs)."""
        self._require_regression()
        return self.variance.sqrt()

    @property
    def noise_std(self) -> Tensor:
        """The standard deviation of the observation noise, (outputs,)."""
        self._require_regression()
        if self._noise_std is None:
            raise AttributeError("noise_std and interval need targets: fit the model with them.")
        return self._noise_std

    @property
    def novelty(self) -> Tensor:
        """Higher is less like the training data, (n,). Only its order means anything.

        Radial taps have a score of their own. For other models it is 1 − the confidence, or in a
        regression the mean of the variance over the noise's.
        """
        if self._novelty is None:
            raise AttributeError("The noise is not estimated yet: call fit(train) on the base.")
        return self._novelty

    @property
    def p_value(self) -> Tensor:
        """At most α for at most a share α of inliers, (n,). It needs RGPR and `calibrate`.

        To reject outliers and wrongly reject 5 % of inliers, use `p_value <= 0.05`. With m held-out
        rows it is never below 1/(m + 1).
        """
        if isinstance(self._calibration, str):
            raise AttributeError(f"There are no p-values: {self._calibration}.")
        if "novelty" not in self._calibration:
            rows = int(self._calibration["inputs"])
            raise AttributeError(
                f"There are no p-values, since {rows} held-out rows could never give one of 0.05: "
                f"calibrate on at least {FEWEST_ROWS}."
                if rows < FEWEST_ROWS
                else "A base method alone has no p-values, since it may be surest of the strangest "
                "inputs. Calibrate RGPR(base).fit(train) instead, or use rgpr.fit."
            )
        return self._calibration.p_values(self.novelty)

    def sets(self, level: float = 0.9, *, allow_empty: bool = True) -> Tensor:
        """For each row, the classes to keep, as (n, classes) booleans. It needs `calibrate`.

        Args:
            level: The share of inliers whose true class is to be kept. Of several labels, or at
                many positions, it is the share of an input's true ones, on average.
            allow_empty: A set is empty if no class is probable enough, which says "do not answer".
                With False the most probable class is always kept, so more than `level` are right.

        Examples:
            >>> model.predict(torch.tensor([[5.0, 0.0]])).sets(0.99).tolist()
            [[True, False, False]]
        """
        kept = -self.probs <= self._threshold(level, "sets")
        return kept if allow_empty else kept.scatter(-1, self.probs.argmax(-1, keepdim=True), True)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends for a regression's targets, each (n, outputs), noise included.

        It needs `calibrate`. Its width follows each row's standard deviation.

        Args:
            level: For each output, the share of inliers whose target is to lie within.

        Examples:
            >>> line = nn.Linear(1, 1)  # stands for your trained regressor
            >>> inputs = torch.randn(900, 1)
            >>> targets = line(inputs).detach() + 0.1 * torch.randn(900, 1)
            >>> first, second, third = zip(inputs.split(300), targets.split(300))
            >>> regression = rgpr.fit(line, first, second, "regression")
            >>> lower, upper = regression.predict(third).interval(0.9)
            >>> 0.8 < ((lower <= third[1]) & (third[1] <= upper)).double().mean().item() < 1
            True
        """
        width = self.std.hypot(self.noise_std)
        half = width * self._threshold(level, "intervals").view_as(self.noise_std)
        half = half.nan_to_num(torch.inf, torch.inf)
        return self.mean - half, self.mean + half

    @property
    def calibrated(self) -> bool:
        """Whether it has `sets` or an `interval`."""
        return not isinstance(self._calibration, str) and "nonconformity" in self._calibration

    def to_frame(self, level: float = 0.9) -> Any:
        """A pandas DataFrame with a line for each row, or for each position that is not padding.

        It has the label, by name if the model knows its `classes`, and the confidence; or for each
        output of a regression the mean and the interval. Then come the novelty and the p-value.

        Args:
            level: Of the intervals.

        Examples:
            >>> list(model.predict(x).to_frame())
            ['label', 'confidence', 'novelty', 'p_value']
        """
        require("frames", "to_frame", "pandas")
        import pandas as pd

        valid, columns = self.valid, dict[str, Any]()
        if self._probs is not None:
            names, labels = self._classes or range(self._probs.shape[-1]), self.labels[valid]
            several = ([names[i] for i in row.nonzero()[:, 0].tolist()] for row in labels)
            columns["label"] = (
                [names[i] for i in labels.tolist()] if labels.ndim == 1 else [*several]
            )
            columns["confidence"] = self.confidence[valid].numpy()
        elif self._family.HAS_NOISE:
            ends = (
                zip(("lower", "upper"), self.interval(level), strict=True)
                if self.calibrated
                else ()
            )
            for name, values in {"mean": self.mean, **dict(ends)}.items():
                each = values[valid].T.numpy()
                columns |= {f"{name}_{i}" if len(each) > 1 else name: v for i, v in enumerate(each)}
        columns |= {
            n: getattr(self, n)[valid].numpy() for n in ("novelty", "p_value") if hasattr(self, n)
        }
        places = valid.nonzero().T.numpy()
        titles = ["row", *(f"position_{axis}" for axis in range(valid.ndim - 1))]
        return pd.DataFrame(
            columns, pd.MultiIndex.from_arrays(places, names=titles) if valid.ndim > 1 else None
        )

    def _mapped(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Prediction:
        """With `function` applied to every tensor that has rows."""
        taken: dict[str, Any] = {
            n: function(v) for n in _BY_ROW if (v := getattr(self, n)) is not None
        }
        by_tap = {name: function(values) for name, values in self.by_tap.items()}
        return replace(self, by_tap=by_tap, **taken | changes)

    def _threshold(self, level: float, what: str) -> Tensor:
        if isinstance(self._calibration, str):
            raise RuntimeError(f"There are no {what}: {self._calibration}.")
        if not self.calibrated:
            raise RuntimeError(
                f"{what.capitalize()} need targets: calibrate on rows that have them."
            )
        return self._calibration.threshold(level)

    def _require_regression(self) -> None:
        if not self._family.HAS_NOISE:
            raise AttributeError(
                "std, noise_std and interval are for regression: use probs, variance or sets."
            )


def joined(parts: list[Prediction]) -> Prediction:
    """The predictions for successive batches, as one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    names = [name for name in _BY_ROW if getattr(first, name) is not None]
    columns: dict[str, Any] = {n: _padded([getattr(part, n) for part in parts]) for n in names}
    by_tap = {name: _padded([part.by_tap[name] for part in parts]) for name in first.by_tap}
    information = tuple(each for part in parts for each in part._information)
    return replace(first, by_tap=by_tap, _information=information, **columns)


def _padded(parts: list[Tensor]) -> Tensor:
    """Joined along the rows. Where batches differ in their positions, zeros fill the ends."""
    sizes = [max(each) for each in zip(*(part.shape[1:] for part in parts), strict=True)]

    def filled(part: Tensor) -> Tensor:
        lacking = [size - own for size, own in zip(sizes, part.shape[1:], strict=True)]
        ends = [end for number in lacking[::-1] for end in (0, number)]
        return torch.nn.functional.pad(part, ends) if any(lacking) else part

    return torch.cat([filled(part) for part in parts])
