"""How targets relate to a network's outputs. There is one record for each kind of target."""

from rgpr.likelihoods.classes import Classes
from rgpr.likelihoods.labels import Labels
from rgpr.likelihoods.likelihood import Columns, Likelihood
from rgpr.likelihoods.numbers import Numbers

__all__ = ["LIKELIHOODS", "Classes", "Columns", "Labels", "Likelihood", "Numbers"]

LIKELIHOODS = {kind.NAME: kind() for kind in (Classes, Numbers, Labels, Likelihood)}
