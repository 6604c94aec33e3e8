"""Decisions that hold a stated level, by split conformal prediction on held-out rows."""
