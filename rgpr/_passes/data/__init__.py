"""Reading a user's data: batches, nested inputs, padding and the units of columns."""
