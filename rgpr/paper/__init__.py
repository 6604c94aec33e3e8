"""What only the notebooks need: data, networks, training, published numbers and plots.

This package is private: it may change in any release.
"""
