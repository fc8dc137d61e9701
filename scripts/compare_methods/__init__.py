"""Measures each system against `plain` and against its paper's baseline, as the context grows."""
