"""A bound on a classifier's confidence at a given distance, whatever its backbone computes.

docs/decisions.md has the proof. In short: the logits are linear in the features, and the fence is
cubic in them. So the worst case is a maximum over one number, the features' distance g.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from rgpr._passes.data import batches, nested
from rgpr._passes.reader import NetworkReader
from rgpr._passes.record import Pass
from rgpr.likelihoods.outputs import class_logits
from rgpr.novelty.detector import FENCE
from rgpr.novelty.fence import EDGE
from rgpr.novelty.radial import Radial
from rgpr.posteriors.base import BaseMethod

_STEPS = 400  # of the grid over g, beyond the fence
_FARTHEST = 1e30


def distances(term: Radial, reader: NetworkReader, data: batches.Data) -> Tensor:
    """Each row's distance at the farthest of its inputs' fences, in float64."""

    def exact(_: str, tensor: Tensor) -> Tensor:
        return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()

    _require_input(term, "distance()")
    fences, found = [each for each in term.sources[FENCE] if each.tap.site is None], []
    for batch, _ in batches.to_predict(data, batches.BATCH_SIZE, reader.schema):
        for x in reader.accepted([batch]) if len(batch) else [batch]:
            inputs = term.reader.inputs(nested.mapped(x, exact))
            taps = {term.plan.taps[index].name: term.keep(index, h) for index, h in inputs}
            each = [fence(Pass(torch.empty(0), taps=taps))[0] for fence in fences]
            found.append(torch.cat(each, dim=1).amax(dim=1).double())
    return torch.cat(found)


def of(term: Radial, base: BaseMethod) -> Certificate:
    """For these radial taps on `base`, or else an error that says why there is none."""
    _require_input(term, "radius()")
    if not term.family.HAS_CLASSES:
        raise TypeError(
            "Without exclusive classes there is no confidence to bound. Use distance()."
        )
    if (factor := base._logit_factor()) is None:
        raise TypeError(
            f"{type(base).__name__} cannot be certified, since its logits are not one linear map "
            "of the features that RGPR reads. Use rgpr.fit, or a base such as LastLayerLaplace."
        )
    plan, fixed = term.plan, next(f for f in term.sources[FENCE] if f.tap.name == term.last)
    layer: Any = base.network.get_submodule(plan.head or "")
    if plan.head is None or layer.in_features != len(fixed["scale"]):
        raise ValueError(
            "This model cannot be certified. The network must end in an nn.Linear with nothing "
            "after it, and layers must include that layer's input, 'features'."
        )
    weights = factor * layer.weight.detach().cpu().double() / fixed["scale"]
    biases = 0 if layer.bias is None else factor * layer.bias.detach().cpu().double()
    biases = biases + factor * base.bias
    fence = 3 * term["fence_gain"].item() ** 3
    return Certificate(weights, biases - weights @ fixed["shift"], fence, shared=not fixed.tap.site)


def _require_input(term: Radial, action: str) -> None:
    if all(tap.site for tap in term.plan.taps):
        cause = "layers leaves 'input' out: put it in"
        if term.plan.indices:
            cause = "token ids have no size, so a text is never far away. Use novelty instead"
        raise ValueError(f"There is no {action} without a tap on the input, and {cause}.")


class Certificate:
    """For the logits `weights`·u + `biases`, where ‖u‖ is the features' distance g.

    Args:
        weights: (outputs, features).
        biases: (outputs,).
        fence: σ_f².
        shared: Whether the features are the input itself, so that there is just one fence.
    """

    def __init__(self, weights: Tensor, biases: Tensor, fence: float, *, shared: bool) -> None:
        rows = torch.cat([weights, biases[:, None]], dim=1).T
        rows = rows - rows.mean(dim=1, keepdim=True) if len(biases) > 1 else class_logits(rows)
        self._slopes, self._biases = rows[:-1].norm(dim=0), rows[-1]
        self._fence, self._shared = fence, shared

    def confidence(self, distance: float) -> float:
        """No input at this distance or more gets a higher confidence."""
        beyond = max(distance - EDGE, 0.0)
        past = torch.logspace(-3, math.log10(100 * (beyond + EDGE)), _STEPS, dtype=torch.float64)
        past = torch.cat([past.new_zeros(1), past])[:, None]
        # Within a step, logits are largest at its far end, and the variance least at its near one.
        # Past the last point, |logit| / √variance only falls, so that point stands for them all.
        cubes = past.clamp(min=beyond) ** 3 if self._shared else past**3 + beyond**3
        variance = math.pi / 8 * self._fence * cubes / 3
        reach, shrink = EDGE + torch.cat([past[1:], past[-1:]]), (1 + variance).rsqrt()
        shrink[-1] = (math.pi / 8 * self._fence * past[-1] ** 3 / 3).rsqrt()
        up = shrink * (reach * self._slopes + self._biases.abs())
        # A class's own variance shrinks its logit further, towards 0, which both ends allow for.
        lowest = (-up).exp()
        others = lowest.sum(dim=1, keepdim=True) - lowest
        return float((1 / (1 + others.clamp(min=0) * lowest)).max())

    def radius(self, confidence: float) -> float:
        """The least distance, to three digits, at which `confidence` is that low."""
        classes = len(self._biases)
        if not 1 / classes < confidence < 1:
            raise ValueError(
                f"radius() takes a confidence above 1/C = {1 / classes:.4g} and below 1, not "
                f"{confidence!r}: the largest of {classes} probabilities is never below 1/C."
            )
        if self.confidence(0.0) <= confidence:
            return 0.0
        low, high = EDGE, _FARTHEST
        if self.confidence(high) > confidence:
            return math.inf
        while high / low > 1.0005:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.confidence(middle) <= confidence else (middle, high)
        return high
