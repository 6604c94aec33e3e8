"""A package, so that none of that name among the dependencies takes its place."""
