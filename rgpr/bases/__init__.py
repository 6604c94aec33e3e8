"""Base methods. Each gives a Gaussian over a network's outputs, or samples of them."""
