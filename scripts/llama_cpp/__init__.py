"""Times specjax against llama.cpp: `python -m scripts.llama_cpp --help`."""
