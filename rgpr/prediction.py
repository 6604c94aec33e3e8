"""A model's answer: its distribution, how novel each input is, and decisions at a stated level."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rgpr._core.extras import require
from rgpr._passes import positions
from rgpr.decisions import drift, ranks
from rgpr.decisions.conformal import FEWEST_ROWS, Conformal
from rgpr.likelihoods import LIKELIHOODS, Likelihood
from rgpr.likelihoods.information import Information

UNCALIBRATED = "call model.calibrate(held_out), and predict again"
_BY_ROW = ["mean", "variance", "residual_variance", "_probs", "_novelty", "_valid", "_labels"]
_BY_ROW += ["_noise_scale"]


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
    _information: Information | None = field(default=None, repr=False)
    _spreads: tuple[Tensor, ...] = field(default=(), repr=False)  # its column, and the residual
    _family: Likelihood = field(default=LIKELIHOODS["classification"], repr=False)
    _classes: list[str] | None = field(default=None, repr=False)
    _valid: Tensor | None = field(default=None, repr=False)
    _labels: Tensor | None = field(default=None, repr=False)  # if not the most probable ones
    _noise_scale: Tensor | None = field(default=None, repr=False)
    _index: Any = field(default=None, repr=False)  # of the inputs, if they were a DataFrame

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.mean)

    def __getitem__(self, rows: Any) -> Prediction:
        """Some rows, by a slice, their numbers or a mask. One number gives a length of 1."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        index = torch.arange(len(self), device="cpu")[rows].reshape(-1)
        own = None if self._index is None else self._index[index.numpy()]
        return self._mapped(lambda tensor: tensor[index], _index=own)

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
        """The most probable class, (n,). Of several labels, whether each applies, (n, labels).

        Those of `rgpr.fit` are always the network's own, even if a class bias favours another.
        """
        return self._family.labels(self.probs) if self._labels is None else self._labels

    @property
    def confidence(self) -> Tensor:
        """The probability of the label, (n,). Of several labels, that of the least certain one."""
        return self._family.confidence(self.probs, self.labels)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the probabilities in nats, (n,)."""
        return self._family.entropy(self.probs)

    @property
    def valid(self) -> Tensor:
        """False at the positions where there is only padding, (n,)."""
        whole = torch.ones_like(self.residual_variance, dtype=torch.bool)
        return whole if self._valid is None else self._valid

    @cached_property
    def mutual_information(self) -> Tensor:
        """The part of the uncertainty that is the model's and not the data's, in nats, (n,).

        It comes from the outputs' full covariance or their samples, with the residual. For a
        classifier that takes 1,000 draws, unless the base has samples and there is no residual.
        """
        if self._information is None:
            raise AttributeError("Only a model's own predictions have a mutual information.")
        shape = self._spreads[0].shape[:-1]  # a forecast's steps are all outputs of one row
        columns = (
            each.flatten(0, len(shape) - 1).flatten(1) for each in (self.mean, *self._spreads)
        )
        noise = None if self._noise_std is None else self._noise_std.flatten()
        mean, spread, added = columns
        return self._information.value(self._family, mean, spread, added, noise).reshape(shape)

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
        rows it is never below 1/(m + 1). A class that looks strange as a whole is compared with its
        own held-out rows too, so that it is not rejected more often than the others.
        """
        return self._detector().p_values(self.novelty, self.mean)

    @cached_property
    def drift(self) -> float:
        """The p-value of "these rows are no stranger than the held-out ones".

        It is at most α for at most a share α of batches of independent inliers, of any size.

        Examples:
            >>> model.predict(3 * x).drift < 0.01
            True
        """
        held_out, valid = self._detector()["novelty_by_input"], self.valid
        if not valid.any():
            raise ValueError("There is no drift without rows: predict for at least one.")
        generator, valid = torch.Generator().manual_seed(0), valid.reshape(len(self), -1)
        rows, owners, _ = positions.counted(len(self), valid, None, 0, generator)
        return drift.p_value(
            held_out, positions.mean_by_input(self.novelty.flatten()[rows], owners)
        )

    def accept(self, max_error: float, *, probability: float = 0.9) -> Tensor:
        """Which rows to answer, (n,) booleans: as many as possible, within a budget of errors.

        It takes the most confident rows, but never one that is far away. If the held-out rows
        cannot show that the budget is met, it takes none. It needs RGPR and `calibrate`.

        Args:
            max_error: The share of the accepted inliers whose label may be wrong, in the long run.
            probability: With which that holds, over the draw of the held-out rows.

        Raises:
            ValueError: If there were too few held-out rows. The message says how many are needed.

        Examples:
            >>> model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]])).accept(0.05).tolist()
            [True, False]
        """
        classes = self.probs.shape[-1] if self._family.HAS_CLASSES else 2
        confidence, held_out = self.confidence, with_targets(self._calibration, "accepted rows")
        if "strangest" not in held_out:
            raise RuntimeError(
                "accept() needs a model from rgpr.fit, or an RGPR calibrated by this release. "
                "A base method alone may be surest of the strangest inputs."
            )
        least = held_out.least_confidence(classes, max_error, probability)
        limit = held_out["strangest"] + ranks.ROUNDING * held_out["strangest"].abs()
        return (confidence >= least) & (self.novelty <= limit) & self.valid

    def sets(self, level: float = 0.9, *, allow_empty: bool = True) -> Tensor:
        """For each row, the classes to keep, as (n, classes) booleans. It needs `calibrate`.

        Args:
            level: The share of inliers whose true class is to be kept. Of several labels, or at
                many positions, it is the share of an input's true ones, on average. It also holds
                for each class that had enough held-out rows.
            allow_empty: A set is empty if no class is probable enough, which says "do not answer".
                With False the most probable class is always kept, so more than `level` are right.

        Raises:
            RuntimeError: If the model was not calibrated with targets.
            ValueError: If there were too few held-out rows for that level.

        Examples:
            >>> model.predict(torch.tensor([[5.0, 0.0]])).sets(0.99).tolist()
            [[True, False, False]]
        """
        probs = self.probs
        kept = -probs <= with_targets(self._calibration, "sets").class_thresholds(
            level, probs.shape[-1]
        )
        return kept if allow_empty else kept.scatter(-1, probs.argmax(-1, keepdim=True), True)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends for a regression's targets, each (n, outputs), noise included.

        It needs `calibrate`. Its width follows each row's standard deviation and, for a model from
        `rgpr.fit`, the noise at that row.

        Args:
            level: For each output, the share of inliers whose target is to lie within.

        Raises:
            RuntimeError: If the model was not calibrated with targets.
            ValueError: If there were too few held-out rows for that level.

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
        width = self._error_std
        half = width * with_targets(self._calibration, "intervals").threshold(level).view_as(
            self.noise_std
        )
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
        If the inputs were a DataFrame, it has their index.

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
        if valid.ndim == 1:
            return pd.DataFrame(columns, self._index)
        rows, *places = valid.nonzero().T.numpy()
        index = pd.RangeIndex(len(self), name="row") if self._index is None else self._index
        levels = [index.get_level_values(level)[rows] for level in range(index.nlevels)]
        titles = [*index.names, *(f"position_{axis}" for axis in range(len(places)))]
        return pd.DataFrame(columns, pd.MultiIndex.from_arrays([*levels, *places], names=titles))

    @property
    def _error_std(self) -> Tensor:
        return error_std(self.variance, self.noise_std, self._noise_scale)

    def _mapped(self, function: Callable[[Tensor], Tensor], **changes: Any) -> Prediction:
        """With `function` applied to every tensor that has rows."""
        taken: dict[str, Any] = {
            n: function(v) for n in _BY_ROW if (v := getattr(self, n)) is not None
        }
        by_tap = {name: function(values) for name, values in self.by_tap.items()}
        if "_spreads" not in changes:
            taken["_spreads"] = tuple(map(function, self._spreads))
        return replace(self, by_tap=by_tap, **taken | changes)

    def _detector(self) -> Conformal:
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
        return self._calibration

    def _require_regression(self) -> None:
        if not self._family.HAS_NOISE:
            raise AttributeError(
                "std, noise_std and interval are for regression: use probs, variance or sets."
            )


def error_std(variance: Tensor, noise: Tensor, scale: Tensor | None) -> Tensor:
    """The expected size of a regression's error, which intervals are multiples of."""
    return (variance + (noise if scale is None else scale * noise).square()).sqrt()


def with_targets(calibration: Conformal | str, what: str) -> Conformal:
    """The calibration, if it had targets. Otherwise an error says how to get `what`."""
    if isinstance(calibration, str):
        raise RuntimeError(f"There are no {what}: {calibration}.")
    if "nonconformity" not in calibration:
        raise RuntimeError(f"{what.capitalize()} need targets: calibrate on rows that have them.")
    return calibration


def joined(parts: list[Prediction]) -> Prediction:
    """The predictions for successive batches, as one."""
    first = parts[0]
    if len(parts) == 1:
        return first
    names = [name for name in _BY_ROW if getattr(first, name) is not None]
    columns: dict[str, Any] = {n: _padded([getattr(part, n) for part in parts]) for n in names}
    by_tap = {name: _padded([part.by_tap[name] for part in parts]) for name in first.by_tap}
    spreads = tuple(map(_padded, zip(*(part._spreads for part in parts), strict=True)))
    return replace(first, by_tap=by_tap, _spreads=spreads, **columns)


def _padded(parts: Sequence[Tensor]) -> Tensor:
    """Joined along the rows. Where batches differ in their positions, zeros fill the ends."""
    if all(part.shape[1:] == parts[0].shape[1:] for part in parts):
        return torch.cat([*parts])
    sizes = [max(each) for each in zip(*(part.shape[1:] for part in parts), strict=True)]

    def filled(part: Tensor) -> Tensor:
        lacking = [size - own for size, own in zip(sizes, part.shape[1:], strict=True)]
        ends = [end for number in lacking[::-1] for end in (0, number)]
        return torch.nn.functional.pad(part, ends)

    return torch.cat([filled(part) for part in parts])
