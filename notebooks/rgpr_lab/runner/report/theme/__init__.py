"""Sphinx's settings and styles."""
