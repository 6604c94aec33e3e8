"""What the kernel sees at a tap: one file for each of the paper's values of `taps`."""
