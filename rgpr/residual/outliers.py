"""Synthetic outliers for tuning, made from inliers and within their range."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def synthetic_outliers(x: Tensor, seed: int = 0) -> Tensor:
    """One outlier per row of `x`.

    Images (n, channels, height, width) give the paper's Noise set. Other inputs are drawn
    uniformly within each column's range, which breaks every dependence between columns.
    """
    generator, x = torch.Generator().manual_seed(seed), x.cpu()
    values = x if x.dtype == torch.float64 else x.float()
    axes = (0, 2, 3) if x.ndim == 4 else (0,)
    low, high = values.amin(axes, keepdim=True), values.amax(axes, keepdim=True)
    if x.ndim == 4:
        unit = _noise_images((values - low) / (high - low).clamp(min=1e-30), generator)
    else:
        unit = torch.rand(x.shape, generator=generator, dtype=values.dtype)
    outliers = low.lerp(high, unit)
    return (outliers if x.is_floating_point() else outliers.round()).to(x.dtype)


def _noise_images(images: Tensor, generator: torch.Generator) -> Tensor:
    """Permute the pixels, blur with σ ~ U[1, 2.5], then take sigmoid(γ(x − ½)), γ ~ U[5, 30]."""
    n, channels, height, width = images.shape
    order = torch.rand(n, 1, height * width, generator=generator).argsort(dim=2)
    images = images.flatten(2).gather(2, order.expand(-1, channels, -1)).view(images.shape)
    sigma = 1 + 1.5 * torch.rand(n, 1, 1, 1, generator=generator)
    gain = 5 + 25 * torch.rand(n, 1, 1, 1, generator=generator)

    def blur(size: int) -> Tensor:  # (n, 1, size, size), with rows that sum to one
        distance = torch.arange(size)[:, None] - torch.arange(size)
        return functional.softmax(-((distance / sigma) ** 2) / 2, dim=-1).to(images)

    return torch.sigmoid(gain * (blur(height) @ images @ blur(width).mT - 0.5))
