"""A bound on a classifier's confidence at a given distance, whatever its backbone computes.

docs/extension.md has the proof. In short: the logits are linear in the features, and the fence is
cubic in them. So the worst case is a maximum over one number, the features' distance g.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rgpr.checks import positive
from rgpr.extension.detectors import EDGE, Detectors
from rgpr.intake.data.batches import Data
from rgpr.intake.taps.plan import Plan
from rgpr.likelihoods import Classes
from rgpr.outputs import class_logits
from rgpr.precision import EXACT
from rgpr.predictor import Predictor

_STEPS = 400  # of the grid over g, beyond the fence
_FARTHEST = 1e30


def distances(predictor: Predictor, plan: Plan, detectors: Detectors, data: Data) -> Tensor:
    """Each row's distance at the farthest of its inputs' fences."""
    _require_input(plan, "distance()")
    found = []
    for x, *_ in predictor.reader.to_predict(data, None):
        each = []
        for tap, h in plan.at_inputs(x, EXACT):
            fence, summary = detectors.fences[tap.name], h.summary()
            tap.require_size(summary.shape[1], len(fence.scale))
            each.append(fence(summary))
        found.append(torch.cat(each, dim=1).amax(dim=1))
    return torch.cat(found)


class Certificate(NamedTuple):
    """For centred logits of which each is at most slope·g + |bias| in size."""

    slopes: Tensor
    biases: Tensor
    fence_variance: float
    one_fence: bool  # The features are the input itself.

    def confidence(self, distance: float) -> float:
        """No input at this distance or more gets a higher confidence."""
        beyond = max(distance - EDGE, 0.0)
        past = torch.logspace(-3, math.log10(100 * (beyond + EDGE)), _STEPS, dtype=torch.float64)
        past = torch.cat([past.new_zeros(1), past])[:, None]  # This is g − 2.
        cubes = past.clamp(min=beyond) ** 3 if self.one_fence else past**3 + beyond**3
        factor = math.pi / 8 * self.fence_variance / 3
        # Within a step, logits are largest at its far end, and the variance least at its near one.
        # Past the last point, |logit| / √variance only falls, so that point stands for them all.
        shrink = (1 + factor * cubes).rsqrt()
        shrink[-1] = (factor * past[-1] ** 3).rsqrt()
        reach = EDGE + torch.cat([past[1:], past[-1:]])
        # A class's own variance shrinks its logit further, towards 0, which both ends allow for.
        lowest = (-shrink * (reach * self.slopes + self.biases.abs())).exp()
        others = (lowest.sum(dim=1, keepdim=True) - lowest).clamp(min=0)
        return float((1 / (1 + others * lowest)).max())

    def radius(self, confidence: float) -> float:
        """The least distance, to three digits, at which the confidence is that low."""
        classes = len(self.biases)
        if not 1 / classes < positive("confidence", confidence) < 1:
            raise ValueError(
                f"radius() takes a confidence above 1/C = {1 / classes:.4g} and below 1, not "
                f"{confidence!r}: the largest of {classes} probabilities is never below 1/C."
            )
        if self.confidence(0.0) <= confidence:
            return 0.0
        if self.confidence(_FARTHEST) > confidence:
            return math.inf
        low, high = EDGE, _FARTHEST
        while high / low > 1.0005:
            middle = math.sqrt(low * high)
            if self.confidence(middle) <= confidence:
                high = middle
            else:
                low = middle
        return high


def of(
    predictor: Predictor, plan: Plan, detectors: Detectors, fence_variance: float, base: str
) -> Certificate:
    """For radial taps on the base method of this name, or an error that says why there is none."""
    _require_input(plan, "radius()")
    if not isinstance(predictor.likelihood, Classes):
        raise TypeError(
            "Without exclusive classes there is no confidence to bound. Use distance()."
        )
    if not predictor.posterior.linear:
        raise TypeError(
            f"{base} cannot be certified, since its logits are not one linear map of the features "
            "that RGPR reads. Use rgpr.fit, or a base such as LastLayerLaplace."
        )
    fence = detectors.fences[detectors.last]
    layer: Any = predictor.networks[0].get_submodule(plan.head or "")
    if plan.head is None or layer.in_features != len(fence.scale):
        raise ValueError(
            "This model cannot be certified. The network must end in an nn.Linear with nothing "
            "after it, and layers must include that layer's input, 'features'."
        )
    tap = next(tap for tap in plan.taps if tap.name == detectors.last)
    weight, centre = EXACT(layer.weight), -fence.shift / fence.scale
    biases = weight @ (centre if tap.origin is None else centre + tap.origin)
    for bias in (layer.bias, getattr(predictor.posterior, "bias", None)):
        if bias is not None:
            biases += EXACT(bias)
    rows = torch.cat([(weight / fence.scale).T, biases[None]])
    rows = rows / getattr(predictor.posterior, "temperature", 1.0)
    rows = rows - rows.mean(dim=1, keepdim=True) if len(biases) > 1 else class_logits(rows)
    return Certificate(rows[:-1].norm(dim=0), rows[-1], fence_variance, tap.site is None)


def _require_input(plan: Plan, action: str) -> None:
    if all(tap.site for tap in plan.taps):
        cause = "layers leaves 'input' out: put it in"
        if plan.indices:
            cause = "token ids have no size, so a text is never far away. Use novelty instead"
        raise ValueError(f"There is no {action} without a tap on the input, and {cause}.")
