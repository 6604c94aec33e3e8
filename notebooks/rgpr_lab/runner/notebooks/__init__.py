"""Finding a notebook and running it once."""
