"""Measures the sparse methods on SmolLM2 and long passages of books."""
