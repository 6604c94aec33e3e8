"""The experiments' networks, and their training."""

# Copies of the first release's notebooks look for the architectures here.
from rgpr.paper.networks.architectures import densenet121, lenet, lenet5, mlp, resnet18

__all__ = ["densenet121", "lenet", "lenet5", "mlp", "resnet18"]
