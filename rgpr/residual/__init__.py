"""The ReLU-GP residual: where it reads the network, what it sees there, and its tuning."""
