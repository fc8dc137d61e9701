"""Checks of the devices and their kernels."""
