"""The notebooks' figures, tables and sliders."""
