# Each target sets up .venv for itself.
PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.
BIN := .venv/bin
export PROMPT

.PHONY: demo test lint wheel-check

demo: .venv/.runtime
	@$(BIN)/specjax generate "$$PROMPT" --config configs/smollm2-360m.yaml

test: .venv/.dev
	$(BIN)/pytest -q

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

wheel-check: .venv/.dev
	bash .ci/check_wheel

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specjax needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	@touch $@ .venv/.runtime
