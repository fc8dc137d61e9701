# Each target sets up .venv for itself.
PYTHON ?= python3
PROMPT ?= Write a Python function that checks whether a number is prime, and explain how it works.
BIN := .venv/bin
export PROMPT

.PHONY: demo test thorough-test lint wheel-check accelerator-check kernel-check compile-check report-check

demo: .venv/.runtime
	@$(BIN)/specjax generate "$$PROMPT" --config configs/smollm2-360m.yaml

# Tiny models spend their time compiling, so they get a quicker compiler. The second run has the one that users get.
# The interpreted GPU and TPU kernels are left to accelerator-check.
QUICK_COMPILER := JAX_DISABLE_MOST_OPTIMIZATIONS=1 XLA_FLAGS=--xla_cpu_use_fusion_emitters=false
TINY_TESTS := $(QUICK_COMPILER) $(BIN)/pytest -q -n 2 --dist loadfile -k 'not interpreted'
test: .venv/.dev
	$(TINY_TESTS) -m 'not (real or rounding or slow or thorough)'
	$(BIN)/pytest -q -m '(real or rounding) and not slow'

thorough-test: .venv/.dev
	$(TINY_TESTS) -m thorough
	JAX_ENABLE_X64=1 JAX_DEBUG_NANS=1 $(TINY_TESTS) -m 'not thorough' -k 'not test_nan_' \
		tests/decoding/test_greedy.py tests/decoding/test_arguments.py

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

wheel-check: .venv/.dev
	bash .ci/check_wheel

# With no device: the kernel tests on the newest JAX, compilation for GPUs and TPUs, and the report in small.
accelerator-check: kernel-check compile-check report-check

kernel-check:
	python=$$($(PYTHON) scripts/environments.py) && $$python -m pytest -q -n 2 tests/kernels tests/decoding/test_backends.py tests/decoding/test_tensor_parallel.py \
		-k 'interpreted or not test_tensor_parallel'

compile-check:
	$(PYTHON) scripts/compile_check.py

report-check: .venv/.dev
	$(QUICK_COMPILER) $(BIN)/python scripts/accelerator_report.py --small --out .venv/accelerator_report.json

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specjax needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	@touch $@ .venv/.runtime
