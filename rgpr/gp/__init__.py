"""Base methods built on GPyTorch, and the DSCS kernel for your own GPyTorch models."""

import warnings

from rgpr._core.extras import require

require("gp", "rgpr.gp", "gpytorch")

with warnings.catch_warnings():
    # GPyTorch's linear_operator still calls torch.jit.script on import; users cannot act on that.
    warnings.filterwarnings("ignore", message=".*torch.jit.script.*")
    from rgpr.gp.bno import BNO
    from rgpr.gp.convgp import ConvGP
    from rgpr.gp.gpdnn import GPDNN
    from rgpr.gp.kernel import DSCSKernel
    from rgpr.gp.svdkl import SVDKL
    from rgpr.gp.svgp import SVGP

__all__ = ["BNO", "GPDNN", "SVDKL", "SVGP", "ConvGP", "DSCSKernel"]
