"""CNN+GP (Tran et al., 2019): random-feature Gaussian processes as modules for your own loop.

network = nn.Sequential(cnngp.with_dropout(backbone), cnngp.GPHead(in_features, classes))
loss = -cnngp.elbo(network, x, y, len(train)) / len(train)
rgpr.MCDropout(network).predict(x).probs
"""

from rgpr.cnngp.features import RandomFeatures
from rgpr.cnngp.head import GPHead
from rgpr.cnngp.inference import elbo, kl_divergence, with_dropout
from rgpr.cnngp.sorf import SORF

__all__ = ["SORF", "GPHead", "RandomFeatures", "elbo", "kl_divergence", "with_dropout"]
