"""CNN+GP (Tran et al., 2019): random-feature Gaussian processes as modules for your own loop.

Put a `GPHead` on a backbone from `with_dropout`, train both on the `elbo`, and predict with
`rgpr.MCDropout`.
"""

from rgpr.cnngp.features import RandomFeatures
from rgpr.cnngp.head import GPHead
from rgpr.cnngp.inference import elbo, kl_divergence, with_dropout
from rgpr.cnngp.sorf import SORF

__all__ = ["SORF", "GPHead", "RandomFeatures", "elbo", "kl_divergence", "with_dropout"]
