"""Measures trained drafters: `python -m scripts.trained --help`."""
