"""Measures methods against each other."""
