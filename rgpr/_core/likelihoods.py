"""How targets relate to outputs: classes through softmax, or numbers with Gaussian noise."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.arguments import name_rows

LIKELIHOODS = ("classification", "regression")


def class_labels(labels: Tensor, classes: int | None, offset: int = 0) -> Tensor:
    """Return labels as (n,) integers below `classes`; `offset` is their first row's number."""
    if labels.ndim == 0 or labels.numel() != len(labels):
        raise ValueError(
            f"Labels must be one class number per row, not of shape {tuple(labels.shape)}. Use "
            "argmax on one-hot labels, or likelihood='regression' for real-valued targets."
        )
    labels = labels.flatten()
    whole = labels.long()
    bad = (whole != labels) | (whole < 0) | (whole >= (classes or math.inf))
    if bad.any():
        span = f"from 0 to {classes - 1}" if classes else "from 0"
        raise ValueError(
            f"Labels must be whole numbers {span}, but are out of range in "
            f"{name_rows(bad, offset)} (the first is {labels[bad][0].item():g}). Renumber the "
            "classes, or use likelihood='regression' for real-valued targets."
        )
    return whole


def real_targets(targets: Tensor, outputs: int | None) -> Tensor:
    """Return regression targets as float64 (n, outputs), on the CPU."""
    if targets.ndim > 2 or (outputs and targets.numel() != len(targets) * outputs):
        raise ValueError(
            f"Targets of shape {tuple(targets.shape)} do not match the network's {outputs} "
            f"outputs: pass shape (rows, {outputs})."
        )
    return targets.cpu().double().reshape(len(targets), -1)


def class_logits(outputs: Tensor) -> Tensor:
    """One logit per class: a single logit f stands for the two logits 0 and f."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs


def gaussian_nll(targets: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """−log N(targets | mean, variance), summed over outputs and averaged over rows."""
    terms = (targets - mean).square() / variance + (2 * torch.pi * variance).log()
    return terms.sum(dim=-1).mean() / 2
