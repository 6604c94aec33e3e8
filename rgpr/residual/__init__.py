"""The ReLU-GP residual. Eq. 8 is in `term`; `taps` and `structure` say where it reads a network."""
