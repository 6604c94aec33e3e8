"""The double-sided cubic spline kernel for GPyTorch."""

from typing import Any

import gpytorch
from torch import Tensor

from rgpr.kernels import dscs_gram, one_sided, spline_sum


class DSCSKernel(gpytorch.kernels.Kernel):  # type: ignore[misc]
    """`rgpr.kernels.dscs` at σ² = 1. Wrap it in a `ScaleKernel` to learn σ².

    Args:
        kwargs: Those of every GPyTorch kernel, such as `active_dims`.

    Examples:
        >>> import gpytorch
        >>> kernel = gpytorch.kernels.ScaleKernel(rgpr.gp.DSCSKernel())
        >>> kernel(x[:5], x[:7]).to_dense().shape
        torch.Size([5, 7])
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """The Gram matrix of (..., n, d) and (..., m, d), or its diagonal."""
        if params.get("last_dim_is_batch"):
            x1, x2 = x1.mT[..., None], x2.mT[..., None]
        return spline_sum(*one_sided(x1, x2)) if diag else dscs_gram(x1, x2)
