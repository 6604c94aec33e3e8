"""How targets relate to a network's outputs: one class for each kind of target."""

from rgpr.likelihoods.classes import Classes
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.numbers import Numbers

__all__ = ["LIKELIHOODS", "Likelihood"]

LIKELIHOODS: dict[str, Likelihood] = {"classification": Classes(), "regression": Numbers()}
