"""This project's extension of the paper: `rgpr.fit`, its radial taps, and `rgpr.evaluate`."""
