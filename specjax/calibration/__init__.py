"""Measures what some methods must know about a device or a pair of models before they can run."""
