"""The parts of scripts/accelerator_report.py."""
