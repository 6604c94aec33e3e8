"""Saved models: the file, and its older versions. It knows models by their descriptions alone."""
