# Each target installs what it needs into .venv.
PYTHON ?= python3
CUDA ?= cuda13
BIN := .venv/bin
PARALLEL := -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow lint parity test-keras test-lowest test-newest docs bench check-cuda check-cuda-all check-wheel test-gpu bench-gpu
.PRECIOUS: .venv/has-%

demo: .venv/has-tutorials
	$(BIN)/python tutorials/digits.py

test: .venv/has-test
	$(BIN)/python -m pytest $(PARALLEL) -m "not slow"

test-slow: .venv/has-test
	$(BIN)/python -m pytest $(PARALLEL) -m slow

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: .venv/has-test .venv/has-parity
	$(BIN)/python -m pytest -q -n 2 tests/parity

test-keras: .venv/has-test .venv/has-keras
	$(BIN)/python -m pytest -q -n 2 tests/keras_backend

# The floors in pyproject.toml. Older Numbas lack LLVM's opaque pointers, and older SciPys a batched sqrtm.
LOWEST := "numpy==2.2.*" "numba==0.62.*" "scipy==1.16.*" "ml_dtypes==0.5.*" "safetensors==0.8.*"
test-lowest:
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/python -m pip install --quiet --editable ".[test]" $(LOWEST)
	build/lowest/bin/python -m pytest $(PARALLEL)

NEWEST_PYTHON ?= python3.14
CORE := $(addprefix tests/,core variables autodiff op_table optimizers tracing kernels interrupts)
test-newest:
	$(NEWEST_PYTHON) -m venv build/newest
	build/newest/bin/python -m pip install --quiet --editable ".[test]"
	build/newest/bin/python -m pytest $(PARALLEL) $(CORE)

docs: .venv/has-docs
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m docs.site.build
	$(BIN)/zensical build --strict --clean --config-file build/mkdocs.yml

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

check-cuda: .venv/has-test .venv/has-cuda-checks
	$(BIN)/python -m tests.cuda --emulator --quick

check-cuda-all: .venv/has-test .venv/has-cuda-checks
	$(BIN)/python -m tests.cuda --emulator

check-wheel:
	$(PYTHON) tests/wheel.py

test-gpu: .venv/has-test .venv/has-$(CUDA)
	$(BIN)/python -m tests.cuda

# For the comparison, install a CUDA build of PyTorch into .venv first.
bench-gpu: .venv/has-test .venv/has-$(CUDA)
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
