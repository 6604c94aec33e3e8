"""From a user's data and network to a `Pass`. Only this package knows of hooks and loaders."""
