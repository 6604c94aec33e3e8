"""RGPR: a base method plus the prior variance of infinitely many ReLU features."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice, count, positive
from rgpr._core.likelihoods import class_logits
from rgpr._data import batches
from rgpr._network.tracing import Site, trace
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.model import Model
from rgpr.posteriors.scoring import Cached
from rgpr.prediction import Outputs
from rgpr.residual import tuning
from rgpr.residual.outliers import synthetic_outliers
from rgpr.residual.spaces import SPACES, Raw
from rgpr.residual.taps import reading, resolve

T = TypeVar("T")


class RGPR(Model):
    """Adds Σₗ σₗ²·k(hₗ, hₗ) to the variance of each of a base method's outputs (eq. 8).

    k is the double-sided cubic spline kernel and hₗ the activations at tap l. The sum grows with
    the cube of the distance from the data, so a classifier's confidence falls to 1/C there.

    Args:
        base: A fitted base method. It is never changed.
        layers: The taps: "input", "features" (the input of the last linear layer) and names of
            modules, for their outputs. None takes the input, the end of each stage of a CNN or
            each hidden layer of an MLP, and the features. After `fit` it shows the choice.
        variance: σ², as one number or one per tap. "auto" gives the taps equal shares that add,
            on average over the fitted data, 0.1 to the logit variance; in regression 2 % of the
            base's variance, or 1 % of the noise variance if it has none.
        taps: What the kernel sees: "standardized" activations as in the paper's experiments,
            "raw" ones as in its formulas, or "whitened" ones, this project's extension.
    """

    _ARGUMENTS = ("taps",)
    _STATE = ("_given_layers", "_given_variance", "_variances")

    def __init__(
        self,
        base: BaseMethod,
        layers: Sequence[str] | None = None,
        variance: float | Sequence[float] | str = "auto",
        taps: str = "standardized",
    ) -> None:
        if not isinstance(base, BaseMethod):
            raise TypeError(
                f"RGPR takes a base method, not a {type(base).__name__}. Wrap a network first, as "
                "in rgpr.LastLayerLaplace(network).fit(train), or use rgpr.from_laplace."
            )
        self.base, self.likelihood = base, base.likelihood
        self.taps = choice("taps", taps, SPACES)
        self._given_layers = _checked_layers(layers)
        self._given_variance = _checked_variance(variance)
        self._sites: dict[str, Site | None] = {}
        self._spaces: list[Raw] = []
        self._variances: Tensor | None = None

    def __repr__(self) -> str:
        """The base and the taps."""
        return f"RGPR({self.base!r}, layers={self.layers!r}, taps={self.taps!r})"

    @property
    def layers(self) -> list[str] | None:
        """The names of the taps."""
        return list(self._sites) or self._given_layers

    @property
    def variance(self) -> float | list[float] | str:
        """Each tap's σ² once fitted. Numbers can be assigned without fitting again."""
        return self._given_variance if self._variances is None else self._variances.tolist()

    @variance.setter
    def variance(self, value: float | Sequence[float]) -> None:
        checked = _checked_variance(value)
        if isinstance(checked, str):
            raise ValueError("Only numbers can be assigned: for 'auto', fit a new RGPR.")
        if self._sites:
            self._variances = self._per_tap(checked)
        self._given_variance = checked

    @property
    def noise_std(self) -> Tensor | None:
        """The base's observation noise."""
        return self.base.noise_std

    def fit(self, data: batches.Data) -> Self:
        """Learn where the training data lie at each tap. Inputs alone will do."""
        self.base._require_ready("RGPR can be fitted on it")
        automatic = self._given_variance == "auto"
        data = batches.repeatable(data) if automatic else data  # "auto" takes a second pass
        with self._updating() as draft:
            draft._fit_spaces(data)
            if automatic:
                draft._variances = draft._automatic_variances(data)
        return self

    def tune(
        self,
        validation: batches.Data,
        outliers: batches.Data | None = None,
        objective: str | None = None,
        *,
        trade_off: float | None = None,
        nll_tolerance: float | None = 0.01,
        seed: int = 0,
    ) -> Self:
        """Choose each tap's σ². The data pass through the network once.

        Args:
            validation: Held-out inliers with targets.
            outliers: Inputs to be unsure about; never the ones you evaluate on. By default they
                are made from the validation inputs: the paper's Noise set for images, and
                uniform draws within each column's range otherwise.
            objective: "entropy" (eq. 12, the default for classification), "nll" (the only one for
                regression) or "ood" (the NLL − λ·the outliers' mean log-probability).
            trade_off: λ; by default 1 for "entropy" and 0.5 for "ood".
            nll_tolerance: Afterwards, shrink all variances until the validation NLL is at most
                this much above the base's. None turns that off, as in the paper.
            seed: For the default outliers and a sampled base.
        """
        self._require_ready("tune()")
        regression = self.likelihood == "regression"
        default = "nll" if regression else "entropy"
        name = choice("objective", default if objective is None else objective, tuning.TRADE_OFFS)
        if regression and (name != "nll" or self.noise_std is None):
            raise ValueError("A regression is tuned by objective='nll', on a base fitted to data.")
        if name == "nll" and outliers is not None:
            raise ValueError("objective='nll' uses no outliers: leave them out.")
        weight = tuning.TRADE_OFFS[name] if trade_off is None else trade_off
        weight, seed = positive("trade_off", weight, or_zero=True), count("seed", seed, 0)
        if nll_tolerance is not None:
            positive("nll_tolerance", nll_tolerance, or_zero=True)
        with self._updating() as draft:
            inputs, targets = zip(*self.base.examples(validation), strict=True)
            inliers = self._cache(inputs, torch.cat(targets), seed)
            if name != "nll" and outliers is None:
                outliers = synthetic_outliers(torch.cat(inputs), seed)
            far = None if outliers is None else self._cache(batches.inputs(outliers), None, seed)
            size = 0.01 * inliers.outputs.variance.mean().item() if regression else 0.1
            unit = _equal_shares(inliers.kernels.mean(dim=0), size)
            found = tuning.minimise(tuning.objective(name, inliers, far, weight), unit)
            guarded = (
                found if nll_tolerance is None else tuning.guard(found, inliers, nll_tolerance)
            )
            draft._variances = guarded
        return self

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on, with copies of the base and its network."""
        self.base = copy.copy(self.base).to(device)
        return self

    def _fit_spaces(self, data: batches.Data) -> None:
        spaces: list[Raw] = []
        for x in batches.inputs(data):
            self.base._accept(x)
            if not spaces:
                network = self.base.mean_network
                self._sites = resolve(
                    None if network is None else trace(network, x), self._given_layers
                )
                spaces = [SPACES[self.taps](name) for name in self._sites]
                if not isinstance(self._given_variance, str):
                    self._variances = self._per_tap(self._given_variance)
            mean, units = self._tap(x, self._mean, [space.units for space in spaces])
            classes = class_logits(mean).shape[1] if self.likelihood == "classification" else 1
            for space, values in zip(spaces, units, strict=True):
                space.observe(self.base._finite(values), self._predicted(mean), classes)
        for space in spaces:
            space.finish()
        self._spaces = [SPACES[self.taps](s.tap, s.constants) for s in spaces]  # without the sums

    def _automatic_variances(self, data: batches.Data) -> Tensor:
        kernels, variance, rows = torch.zeros(()), 0.0, 0
        for x in batches.inputs(data):
            if self.likelihood == "regression":
                outputs, values = self._outputs_and_kernels(x, None, 0)
                variance += outputs.variance.mean(dim=1).sum().item()
            else:
                values = self._kernels(x)
            kernels, rows = kernels + values.sum(dim=0), rows + len(x)
        size = 0.1
        if self.likelihood == "regression":
            noise = 0.0 if self.noise_std is None else self.noise_std.square().mean().item()
            size = 0.02 * variance / rows or 0.01 * noise
        return _equal_shares(self.base._finite(kernels) / rows, size)

    def _per_tap(self, variance: float | list[float]) -> Tensor:
        values = variance if isinstance(variance, list) else [variance] * len(self._sites)
        if len(values) != len(self._sites):
            raise ValueError(
                f"variance has {len(values)} numbers for the {len(self._sites)} taps "
                f"{list(self._sites)}: give one number, or one per tap."
            )
        return torch.tensor(values, dtype=torch.float64)

    def _tap(
        self, x: Tensor, run: Callable[[Tensor], T], functions: list[Callable[[Tensor], Tensor]]
    ) -> tuple[T, list[Tensor]]:
        """Return `run(x)`, and what each tap's function made of its activations meanwhile."""
        found: list[list[Tensor]] = [[] for _ in functions]  # `run` may take a few rows at a time

        def read(index: int, h: Tensor) -> None:
            found[index].append(functions[index](h))

        readers: dict[Site, list[Callable[[Tensor], None]]] = {}
        for index, site in enumerate(self._sites.values()):
            if site is None:
                read(index, x)
            else:
                readers.setdefault(site, []).append(partial(read, index))
        with reading(self.base.mean_network, readers):
            result = run(x)
        for name, parts in zip(self._sites, found, strict=True):
            if sum(map(len, parts)) != len(x):
                raise ValueError(
                    f"The tap {name!r} did not see each row exactly once. Choose layers that "
                    "run for every input."
                )
        return result, [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in found]

    def _mean(self, x: Tensor) -> Tensor:
        """Run the mean network. Only whitening needs the result, so only it pays for a GP's."""
        needed = self.taps == "whitened" or self.base.mean_network is None
        return self.base._centre(x) if needed else self.base.forward(x)

    def _predicted(self, mean: Tensor) -> Tensor:
        if self.likelihood == "regression":
            return torch.zeros(len(mean), dtype=torch.long)
        return class_logits(mean).argmax(dim=1)

    def _finish(self, mean: Tensor, summaries: list[Tensor]) -> Tensor:
        predicted, pairs = self._predicted(mean), zip(self._spaces, summaries, strict=True)
        return torch.stack([space.kernel(summary, predicted) for space, summary in pairs], dim=1)

    def _kernels(self, x: Tensor) -> Tensor:
        """k(hₗ, hₗ) at σ² = 1, (n, taps), from a pass of the mean network."""
        return self._finish(*self._tap(x, self._mean, [s.summarise for s in self._spaces]))

    def _outputs_and_kernels(
        self, x: Tensor, samples: int | None, seed: int
    ) -> tuple[Outputs, Tensor]:
        self.base._accept(x)
        run = partial(self.base.outputs, samples=samples, seed=seed)
        if not self.base.single_pass:
            return run(x), self._kernels(x)
        outputs, summaries = self._tap(x, run, [space.summarise for space in self._spaces])
        return outputs, self._finish(outputs.mean, summaries)

    def _outputs_and_residual(
        self, x: Tensor, samples: int | None, seed: int
    ) -> tuple[Outputs, Tensor]:
        assert self._variances is not None
        outputs, kernels = self._outputs_and_kernels(x, samples, seed)
        return outputs, kernels @ self._variances

    def _cache(self, inputs: Iterable[Tensor], targets: Tensor | None, seed: int) -> tuning.Tapped:
        parts, kernels = zip(
            *(self._outputs_and_kernels(x, None, seed) for x in inputs), strict=True
        )
        cached = Cached.of(parts, targets, self.noise_std)
        self.base._finite(cached.means.sum() + cached.variance.sum())
        return tuning.Tapped(cached, self.base._finite(torch.cat(kernels)))

    def _networks(self) -> list[nn.Module]:
        return self.base._networks()

    def _row_shape(self, x: Tensor) -> tuple[int, ...]:
        return self.base._row_shape(x)

    def _require_ready(self, action: str) -> None:
        if self._variances is None:
            raise RuntimeError(f"RGPR needs fit(train) before {action}")
        self.base._require_ready(action)

    def _export(self) -> dict[str, Any]:
        constants = [space.constants for space in self._spaces]
        return super()._export() | {"sites": self._sites, "constants": constants}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._sites = {name: site and Site(*site) for name, site in state["sites"].items()}
        self._spaces = list(map(SPACES[self.taps], self._sites, state["constants"]))


def _equal_shares(mean_kernels: Tensor, total: float) -> Tensor:
    """Variances with which the taps add equal parts of `total`.

    A tap that is constant on the data adds nothing there, and is treated as if its kernel were 1.
    """
    varies = mean_kernels > 1e-18
    return total / varies.sum().clamp(min=1).item() / mean_kernels.where(varies, 1.0)


def _checked_layers(layers: Sequence[str] | None) -> list[str] | None:
    if layers is None:
        return None
    names = [layers] if isinstance(layers, str) else list(layers)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(
            "layers must be None, or distinct names from network.named_modules(), 'input' and "
            f"'features', not {names!r}."
        )
    return names


def _checked_variance(variance: Any) -> float | list[float] | str:
    if isinstance(variance, str):
        return choice("variance", variance, ("auto",))
    if isinstance(variance, Iterable) and getattr(variance, "ndim", 1) > 0:
        return [positive("variance", value, or_zero=True) for value in variance]
    return positive("variance", variance, or_zero=True)
