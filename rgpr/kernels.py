"""The covariance functions of infinitely many ReLU features."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from rgpr.checks import count, positive

__all__ = ["arc_cosine", "cubic_spline", "dscs", "dscs_diagonal", "relu_features"]

Lengthscale: TypeAlias = float | Sequence[float] | Tensor

_CHUNK = 2**16  # elements in a temporary of `dscs`, unless x2 itself is larger
_DEVICE_CHUNK = 2**25  # the same on a GPU, where each launch costs more than a cache miss


def cubic_spline(x1: Tensor, x2: Tensor, variance: float = 1.0, *, start: float = 0.0) -> Tensor:
    """The one-sided cubic spline kernel, σ²·m²(3M − m)/6.

    m and M are the smaller and the larger distance to the right of `start`, and the kernel is
    zero to its left.

    Args:
        x1: Points on the line, (n,) or (n, 1).
        x2: Points on the line, (m,) or (m, 1).
        variance: σ².
        start: The position of the leftmost ReLU, the paper's c_min.

    Returns:
        The Gram matrix, (n, m).

    Examples:
        >>> points = torch.tensor([-3.0, 3.0])
        >>> rgpr.kernels.cubic_spline(points, points).round().tolist()
        [[0.0, 0.0], [0.0, 9.0]]
    """
    return dscs((_line(x1) - start).relu(), (_line(x2) - start).relu(), variance)


def dscs(x1: Tensor, x2: Tensor, variance: float = 1.0) -> Tensor:
    """The double-sided cubic spline kernel (equation 3), in O(n·m) memory.

    Each coordinate gives σ²·m²(3M − m)/6, with m and M the smaller and the larger absolute value,
    or zero if the signs differ. The kernel is the mean over coordinates.

    Args:
        x1: Points, (n, d).
        x2: Points, (m, d).
        variance: σ².

    Returns:
        The Gram matrix, (n, m).

    Examples:
        >>> points = torch.tensor([[-3.0], [3.0]])
        >>> rgpr.kernels.dscs(points, points).round().tolist()
        [[9.0, 0.0], [0.0, 9.0]]
    """
    return positive("variance", variance, or_zero=True) * dscs_gram(*_pair(x1, x2))


def dscs_gram(x1: Tensor, x2: Tensor) -> Tensor:
    """`dscs` at σ² = 1 for batches, (..., n, d) and (..., m, d), a few rows at a time."""
    x1, x2 = one_sided(x1, x2)
    size = _CHUNK if x1.is_cpu else _DEVICE_CHUNK
    rows = [x1[..., :, None, :]]
    if not torch.compiler.is_compiling():  # The number of rows is a symbol then.
        rows = rows[0].split(max(1, size // max(1, x2.numel())), dim=-3)
    return torch.cat([spline_sum(chunk, x2[..., None, :, :]) for chunk in rows], dim=-2)


def one_sided(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """Positive and negative parts as separate coordinates, scaled so that sums become means."""
    scale = (6 * x1.shape[-1]) ** (-1 / 3)
    # Pixels are never negative, which halves the work. A GPU would have to stop to tell us.
    if torch.compiler.is_compiling() or not x1.is_cpu or (x1 < 0).any() or (x2 < 0).any():
        x1, x2 = (torch.cat([x, -x], dim=-1).relu() for x in (x1, x2))
    return scale * x1, scale * x2


def spline_sum(a: Tensor, b: Tensor) -> Tensor:
    """Σ m²(3M − m) over the last axis, for the results of `one_sided`."""
    small = torch.minimum(a, b)
    return 3 * torch.linalg.vecdot(small * small, (a + b).sub_(small, alpha=4 / 3))  # type: ignore[no-any-return]


def dscs_diagonal(x: Tensor, variance: float = 1.0) -> Tensor:
    """The diagonal of `dscs(x, x)`, σ²·mean(abs(x)³)/3: (n, d) to (n,).

    Args:
        x: Points, (n, d).
        variance: σ².

    Examples:
        >>> rgpr.kernels.dscs_diagonal(torch.tensor([[3.0], [30.0]])).round().tolist()
        [9.0, 9000.0]
    """
    x = _points(x)
    return sum_of_cubes(x * gain(positive("variance", variance, or_zero=True), x.shape[1]))[:, 0]


def gain(variance: float, size: int) -> float:
    """The g with `dscs_diagonal(x, variance)` = Σⱼ |g·xⱼ|³, for points of `size` coordinates.

    Scaling before cubing overflows only if the result itself does.
    """
    return math.cbrt(variance / (3 * size))


def sum_of_cubes(scaled: Tensor) -> Tensor:
    """Σⱼ |zⱼ|³ for each row, (n, d) to (n, 1). It overwrites `scaled`, to save two temporaries."""
    return scaled.abs_().pow_(3).sum(dim=1, keepdim=True)


def relu_features(
    x: Tensor, num_features: int, variance: float = 1.0, *, limit: float = 5.0
) -> Tensor:
    """Finitely many ReLU features Φ, whose ΦΦᵀ tends to `dscs` within ±`limit` (eq. 9).

    For each coordinate, `num_features` ReLUs point right and as many point left. Their kinks are
    spaced evenly from 0 to ±`limit`, and each is scaled by √(σ²·limit / (num_features·d)).

    Args:
        x: Points, (n, d).
        num_features: K, the number of ReLUs on each side.
        variance: σ².
        limit: The position of the outermost kink, the paper's c_max.

    Returns:
        Φ, (n, 2·d·K).

    Examples:
        >>> features = rgpr.kernels.relu_features(torch.tensor([[3.0]]), 1000)
        >>> round((features @ features.T).item())  # dscs gives 3³/3
        9
    """
    x = _points(x)
    size, limit = count("num_features", num_features), positive("limit", limit)
    kinks = torch.linspace(0, limit, size, dtype=x.dtype, device=x.device)
    features = (torch.cat([x, -x], dim=1)[..., None] - kinks).relu().flatten(1)
    weight = positive("variance", variance, or_zero=True) * limit / (size * x.shape[1])
    return features * math.sqrt(weight)


def arc_cosine(
    x1: Tensor, x2: Tensor, variance: float = 1.0, lengthscale: Lengthscale = 1.0
) -> Tensor:
    """The order-one arc-cosine kernel, (σ²/π)·‖u‖‖v‖·(sin α + (π − α)·cos α).

    u and v are the points divided by ℓ, and α is the angle between them.

    Args:
        x1: Points, (n, d).
        x2: Points, (m, d).
        variance: σ².
        lengthscale: ℓ: one number, or one per coordinate.

    Returns:
        The Gram matrix, (n, m).

    Examples:
        >>> point = torch.tensor([[3.0, 4.0]])
        >>> round(rgpr.kernels.arc_cosine(point, point).item())  # its squared length
        25
    """
    u, v = (x / lengthscales(lengthscale, x.shape[1]).to(x) for x in _pair(x1, x2))
    norms = u.norm(dim=1)[:, None] * v.norm(dim=1)
    cosine = (u @ v.T / norms.where(norms > 0, 1.0)).clamp(-1, 1)
    # The formula's derivative in α vanishes, and that of arccos would be infinite at α = 0.
    angle = cosine.detach().arccos()
    shape = angle.sin() + (math.pi - angle) * cosine
    gram: Tensor = norms * shape / math.pi
    return positive("variance", variance, or_zero=True) * gram


def lengthscales(lengthscale: Lengthscale, size: int) -> Tensor:
    """Checked lengthscales for `size` coordinates, in float64 on the CPU."""
    expected = f"lengthscale must be one positive, finite number, or {size} of them"
    try:
        values = torch.as_tensor(lengthscale, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}, not {lengthscale!r}.") from error
    if values.shape not in ((), (1,), (size,)) or not ((values > 0) & values.isfinite()).all():
        raise ValueError(f"{expected}, not {lengthscale!r}.")
    return values.expand(size)


def _pair(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    x1, x2 = _points(x1), _points(x2)
    if x1.shape[1] != x2.shape[1]:
        raise ValueError(f"x1 has {x1.shape[1]} coordinates and x2 {x2.shape[1]}: they must agree.")
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    return x1.to(dtype), x2.to(dtype)


def _points(x: Tensor) -> Tensor:
    x = torch.as_tensor(x)
    if x.ndim != 2 or x.shape[1] == 0:
        raise ValueError(
            f"Points must have shape (n, d), not {tuple(x.shape)}: "
            "use x[:, None] for scalars and x.flatten(1) for images."
        )
    return x if x.is_floating_point() else x.double()


def _line(x: Tensor) -> Tensor:
    x = torch.as_tensor(x)
    if x.ndim not in (1, 2) or x.numel() != len(x):
        raise ValueError(f"cubic_spline takes scalars, (n,), not {tuple(x.shape)}: see dscs.")
    return _points(x.reshape(len(x), 1))
