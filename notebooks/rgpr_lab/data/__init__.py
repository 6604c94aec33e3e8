"""The experiments' data: benchmarks, outliers, and the user's own folders and tables."""
