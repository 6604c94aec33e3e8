"""A model's answer: its distribution, how novel each input is, and decisions at a stated level."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr.about import About
from rgpr.checks import require_extra, share
from rgpr.decisions import drift
from rgpr.decisions.calibration import Predicted, coverage_in
from rgpr.decisions.drift import Counts
from rgpr.decisions.p_values import FEWEST_ROWS, PValues
from rgpr.intake import positions
from rgpr.likelihoods import Columns, Numbers


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """A model's answer for n inputs. It has a length, and can be indexed by rows.

    Every tensor is on the CPU, and float64 unless it holds labels. If the network gives outputs at
    many positions, their axes follow the rows in every shape below.

    Examples:
        >>> prediction = model.predict(x)
        >>> len(prediction[prediction.p_value > 0.05]) > 270  # the accepted rows, of 300
        True
    """

    _columns: Columns
    _about: About
    _index: Any = None  # Of the inputs, if they were a DataFrame.

    def __repr__(self) -> str:
        rows = "1 row" if len(self) == 1 else f"{len(self):,} rows"
        return f"Prediction for {rows}\n{self._about.described(self.mean.shape[-1])}"

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, rows: Any) -> "Prediction":
        """Some rows, by a slice, their numbers or a mask. One number gives a length of 1."""
        rows = rows.cpu() if isinstance(rows, Tensor) else rows
        numbers = torch.arange(len(self), device="cpu")[rows].reshape(-1)
        columns = {name: column[numbers] for name, column in self._columns.items()}
        index = None if self._index is None else self._index[numbers.numpy()]
        return Prediction(columns, self._about, index)

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[row] for row in range(len(self)))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "A prediction holds several arrays. Take one of them, such as probs or mean, or call "
            "to_frame() for a table."
        )

    @property
    def mean(self) -> Tensor:
        """The mean of the outputs (logits, for a classifier), (n, outputs)."""
        return self._columns["mean"]

    @property
    def variance(self) -> Tensor:
        """Their variance, including the residual, (n, outputs)."""
        return self._columns["variance"]

    @property
    def residual_variance(self) -> Tensor:
        """What RGPR added to each output, (n,). It is zero for a base method.

        A regression shares it out in each output's own unit, and this is the mean over them.
        """
        return self._like_novelty(self._columns["added"][..., 0])

    @property
    def by_tap(self) -> dict[str, Tensor]:
        """How strange each input looks at each of RGPR's taps, {name: (n,)}.

        With radial taps 0 is a typical inlier, and 1 is exceeded by a sixth of them. Otherwise it
        is that tap's part of `residual_variance`.
        """
        taps = enumerate(self._about.names.taps)
        return {name: self._like_novelty(self._columns["by_tap"][..., i]) for i, name in taps}

    @property
    def probs(self) -> Tensor:
        """Class probabilities, (n, classes); a single logit gives two columns."""
        if "probs" not in self._columns:
            raise AttributeError(
                "A regression has no probabilities: use mean, std and noise_std. Nor has an "
                "encoder: use novelty."
            )
        return self._columns["probs"]

    @property
    def labels(self) -> Tensor:
        """The most probable class, (n,). Of several labels, whether each applies, (n, labels).

        Those of `rgpr.fit` are always the network's own, even if a class bias favours another.
        """
        return self._decided()["labels"]

    @property
    def confidence(self) -> Tensor:
        """The probability of the label, (n,). Of several labels, that of the least certain one."""
        return self._decided()["confidence"]

    @property
    def entropy(self) -> Tensor:
        """The entropy of the probabilities in nats, (n,)."""
        return self._about.likelihood.entropy(self.probs)

    @property
    def valid(self) -> Tensor:
        """False at the positions where there is only padding, (n,)."""
        return self._columns.get("valid", torch.ones_like(self.novelty, dtype=torch.bool))

    @cached_property
    def mutual_information(self) -> Tensor:
        """The part of the uncertainty that is the model's and not the data's, in nats, (n,).

        It comes from the outputs' full covariance or their samples, with the residual. For a
        classifier that takes 1,000 draws, unless the base has samples and there is no residual.
        """
        likelihood, information = self._about.likelihood, self._about.information
        assert information is not None
        shape = self._columns["added"].shape[:-1]  # A forecast's steps are all outputs of one row.
        names = ("mean", "spread", "added")
        columns = (self._columns[name].flatten(0, len(shape) - 1).flatten(1) for name in names)
        return information.value(likelihood, *columns).reshape(shape)

    @property
    def std(self) -> Tensor:
        """The standard deviation of the regression function, without the noise, (n, outputs)."""
        self._regression()
        return self.variance.sqrt()

    @property
    def noise_std(self) -> Tensor:
        """The standard deviation of the observation noise, (outputs,)."""
        noise = self._regression().noise
        if noise is None:
            raise AttributeError("noise_std and interval need targets: fit the model with them.")
        return noise.reshape(self.mean.shape[1:]).clone()

    @property
    def novelty(self) -> Tensor:
        """Higher is less like the training data, (n,). Only its order means anything.

        Radial taps have a score of their own. For other models it is 1 − the confidence, or in a
        regression the mean of the variance over the noise's.
        """
        return self._columns["novelty"]

    @property
    def p_value(self) -> Tensor:
        """At most α for at most a share α of inliers, (n,). It needs RGPR and `calibrate`.

        To reject outliers and wrongly reject 5 % of inliers, use `p_value <= 0.05`. With m held-out
        rows it is never below 1/(m + 1). A class that looks strange as a whole is compared with its
        own held-out rows too, so that it is not rejected more often than the others.
        """
        return self._held_out()[0](self._columns)

    @property
    def reason(self) -> NDArray[Any]:
        """The name of the view in which each row looks strangest, (n,). It needs radial taps.

        That is "column: age" for a cell outside its column, "columns together" for a table's row
        as a whole, "tap: layer1" for one layer, or "overall" for the score that blends all taps.
        Every row has one, so read it for those that `p_value` rejects.

        Examples:
            >>> model.predict(torch.tensor([[5.0, 90.0]])).reason.tolist()
            ['column: 1']
        """
        if "views" not in self._columns:
            raise AttributeError("Only radial taps give a reason: use rgpr.fit, or read by_tap.")
        views = self._columns["views"]
        reason, last = views.argmax(dim=-1), views.shape[-1] - 1
        if "column" in self._columns:
            reason += self._columns["column"][..., 0] * (reason == last)
        names = np.array(self._about.names.reasons, dtype=object)
        return np.asarray(names[self._like_novelty(reason).numpy()])

    @property
    def drift(self) -> float:
        """The p-value of "these rows come from the same source as the held-out ones".

        It is at most α for at most a share α of batches of independent inliers, of any size. It is
        the least of `drift_by`, which says what has changed.

        Examples:
            >>> model.predict(3 * x).drift < 0.01
            True
        """
        return min(self.drift_by.values())

    @cached_property
    def drift_by(self) -> dict[str, float]:
        """Each monitor's p-value, {name: p-value}. Those at or below your level have drifted.

        They allow for how many monitors there are. "novelty" watches for stranger rows, "extremes"
        for a few absurd ones, and "classes" the shares of the labels. The others, such as
        "column: age", watch one column or tap for a change in either direction.

        Examples:
            >>> stuck = model.predict(x * torch.tensor([1.0, 0.0]))
            >>> stuck.drift_by["column: 0"] > 0.01 > stuck.drift_by["column: 1"]
            True
        """
        _, held_out, counts = self._held_out()
        if not self.valid.any():
            raise ValueError("There is no drift without rows: predict for at least one.")
        novelty, new = self._sampled().watched(self._about.likelihood)
        stranger = drift.stranger(held_out, novelty)
        return drift.by_monitor(stranger, self._about.names.monitors, counts, new)

    def accept(self, max_error: float, *, probability: float = 0.9) -> Tensor:
        """Which rows to answer, (n,) booleans: as many as possible, within a budget of errors.

        It takes the most confident rows, but none that is far away or has a p-value of 0.01 or
        less. If the held-out rows cannot show that the budget is met, it takes none. It needs RGPR
        and `calibrate`.

        Args:
            max_error: The share of the accepted inliers whose label may be wrong, in the long run.
            probability: With which that holds, over the draw of the held-out rows.

        Raises:
            ValueError: If there were too few held-out rows. The message says how many are needed.

        Examples:
            >>> model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]])).accept(0.05).tolist()
            [True, False]
        """
        likelihood, calibration = self._about.likelihood, self._about.calibration
        chance = likelihood.undecided(self.probs.shape[-1])
        coverage_in(calibration, "accepted rows")
        if isinstance(calibration, str) or calibration.acceptance is None:
            raise RuntimeError(
                "accept() needs a model from rgpr.fit, or an RGPR calibrated by this release. "
                "A base method alone may be surest of the strangest inputs."
            )
        risk = 1 - share("probability", probability, 0.9)
        rows = self.confidence, self.novelty
        return calibration.acceptance.accepted(*rows, chance, max_error, risk) & self.valid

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
        kept = self._covering(level, self.probs.shape[-1], "sets")["sets"]
        return kept if allow_empty else kept.scatter(-1, self.probs.argmax(-1, keepdim=True), True)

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
        _ = self.noise_std  # It refuses a model that has none.
        ends = self._covering(level, 0, "intervals")
        return ends["lower"], ends["upper"]

    @property
    def calibrated(self) -> bool:
        """Whether it has `sets` or an `interval`."""
        calibration = self._about.calibration
        return not isinstance(calibration, str) and calibration.coverage is not None

    def to_frame(self, level: float = 0.9) -> Any:
        """A pandas DataFrame with a line for each row, or for each position that is not padding.

        It has the label, by name if the model knows its `classes`, the confidence, the set, and the
        probabilities of up to 20 classes; or for each output of a regression the mean and the
        interval. Then come the novelty, the p-value and the reason. If the inputs were a
        DataFrame, it has their index.

        Args:
            level: Of the sets or intervals.

        Examples:
            >>> frame = model.predict(x).to_frame()
            >>> list(frame)[:4], list(frame)[-3:]
            (['label', 'confidence', 'set', 'prob_0'], ['novelty', 'p_value', 'reason'])
        """
        require_extra("frames", "to_frame", "pandas")
        from rgpr.frames import frame

        columns: dict[str, Any] = self._about.likelihood.decided(self._columns)
        if isinstance(self._about.likelihood, Numbers):
            columns["mean"] = self.mean
            if self.calibrated:
                columns["lower"], columns["upper"] = self.interval(level)
        elif self.calibrated:
            level = share("level", level, 0.9)
            with suppress(ValueError):  # Too few held-out rows give no sets, but still a table.
                columns["set"] = self.sets(level)
        for name in ("probs", "novelty", "p_value", "reason"):
            if hasattr(self, name):
                columns[name] = getattr(self, name)
        return frame(columns, self.valid, self._about.classes, self._index)

    def _sampled(self) -> Predicted:
        """What the drift watches, with positions drawn as they are from a held-out input."""
        shape = self._columns["added"].shape[:-1]  # A forecast's steps are all outputs of one row.
        valid = self._columns.get("valid", torch.ones(shape, dtype=torch.bool))
        random = torch.Generator().manual_seed(0)
        rows, inputs, _ = positions.drawn(
            valid.reshape(len(self), -1), None, 0, random, held_out=False
        )
        columns = {"novelty": self.novelty.reshape(shape.numel(), -1)[rows, 0]}
        for name in self._columns.keys() & {"probs", "labels", "bins"}:
            columns[name] = self._columns[name].flatten(0, len(shape) - 1)[rows]
        return Predicted(columns, None, inputs)

    def _like_novelty(self, values: Tensor) -> Tensor:
        """A forecast's steps all get their row's value. One that has overflowed is infinite."""
        steps = [1] * (self.novelty.ndim - values.ndim)
        values = values.reshape(*values.shape, *steps).expand_as(self.novelty)
        return values.nan_to_num(torch.inf, torch.inf).contiguous()

    def _decided(self) -> Columns:
        return self._about.likelihood.decided(self._columns | {"probs": self.probs})

    def _covering(self, level: float, classes: int, what: str) -> Columns:
        thresholds = coverage_in(self._about.calibration, what).thresholds(level, classes)
        return self._about.likelihood.covering(self._columns, thresholds)

    def _regression(self) -> Numbers:
        if not isinstance(self._about.likelihood, Numbers):
            raise AttributeError(
                "std, noise_std and interval are for regression: use probs, variance or sets."
            )
        return self._about.likelihood

    def _held_out(self) -> tuple[PValues, Tensor, Counts | None]:
        calibration = self._about.calibration
        if isinstance(calibration, str):
            raise AttributeError(f"There are no p-values: {calibration}.")
        if calibration.p_values is not None and calibration.novelty_by_input is not None:
            return calibration.p_values, calibration.novelty_by_input, calibration.counts
        if calibration.count < FEWEST_ROWS:
            raise AttributeError(
                f"There are no p-values, since {calibration.count} held-out rows could never give "
                f"one of 0.05: calibrate on at least {FEWEST_ROWS}."
            )
        raise AttributeError(
            "A base method alone has no p-values, since it may be surest of the strangest "
            "inputs. Calibrate RGPR(base).fit(train) instead, or use rgpr.fit."
        )
