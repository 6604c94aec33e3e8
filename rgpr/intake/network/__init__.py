"""Copying, running, watching and measuring a user's network."""
