"""The parts of scripts/compile_check.py."""
