"""A user's own table: from the file (`sheet`) to its `cells`, its `columns` and a `dataset`."""
