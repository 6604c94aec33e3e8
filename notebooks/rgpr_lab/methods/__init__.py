"""The methods that the experiments compare, with their settings."""
