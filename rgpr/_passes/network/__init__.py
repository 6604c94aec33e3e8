"""Running, copying and tracing a user's network, and the one training loop."""
