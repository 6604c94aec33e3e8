"""The experiments' networks, and their training."""
