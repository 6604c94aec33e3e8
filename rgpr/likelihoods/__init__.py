"""How targets relate to a network's outputs: one class for each kind of target."""

from rgpr.likelihoods.classes import Classes
from rgpr.likelihoods.labels import Labels
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.numbers import Numbers

__all__ = ["LIKELIHOODS", "Likelihood", "declared"]

LIKELIHOODS: dict[str | None, Likelihood] = {
    "classification": Classes(),
    "regression": Numbers(),
    "multilabel": Labels(),
    None: Likelihood(),
}
_PROBLEM_TYPES = {"multi_label_classification": "multilabel", "regression": "regression"}


def declared(network: object) -> str:
    """The likelihood that a model from `transformers` names, and otherwise "classification"."""
    problem = getattr(getattr(network, "config", None), "problem_type", None)
    return _PROBLEM_TYPES.get(str(problem), "classification")
