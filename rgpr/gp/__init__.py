"""Base methods with Gaussian processes, and the DSCS kernel for your own GPyTorch models."""

import warnings

from rgpr.checks import require_extra
from rgpr.gp.deep_kernels import GPDNN, SVDKL
from rgpr.gp.on_inputs import BNO, SVGP, ConvGP

require_extra("gp", "rgpr.gp", "gpytorch")

with warnings.catch_warnings():
    # GPyTorch's linear_operator still calls torch.jit.script on import. Users cannot act on that.
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    from rgpr.gp.kernel import DSCSKernel

__all__ = ["BNO", "GPDNN", "SVDKL", "SVGP", "ConvGP", "DSCSKernel"]
