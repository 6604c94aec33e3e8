"""What a model learns from passes: the interfaces, and what several statistics share."""
