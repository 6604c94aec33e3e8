"""Running sums and robust statistics, which learn from one batch after another."""
