"""Times this checkout against another: `python -m scripts.compare_commits --help`."""
