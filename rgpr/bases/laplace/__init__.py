"""Laplace approximations: a Gaussian around the trained weights, as wide as the loss is flat."""
