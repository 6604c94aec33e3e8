"""Reading a user's data, in whatever form they come, as batches of tensors."""
