"""Laplace approximations, and the parts that they share."""
