"""The plain network."""

from rgpr.bases.method import BuiltIn


class PointEstimate(BuiltIn):
    """The network as it is, with no uncertainty over its weights (MAP).

    Args:
        network: A trained network that returns logits or regression outputs.
        likelihood: "classification", "regression" or "multilabel"; or None for an encoder.

    Examples:
        >>> rgpr.PointEstimate(network).predict(x).variance.max().item()
        0.0
    """

    single_pass = True
    _LIKELIHOODS = ("classification", "regression", "multilabel", None)
