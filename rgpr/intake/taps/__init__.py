"""Where a network is read: choosing the taps, and summarising their activations."""
