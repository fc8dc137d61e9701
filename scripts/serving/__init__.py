"""Loads and times `specjax serve`: `python -m scripts.serving --help`."""
