PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: docs env lab test test-unit test-slow test-gpu lint benchmarks stress

env: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

lab: $(READY)
	$(BIN)/distdebug lab $(LAB_OPTIONS)

test: $(READY)
	$(BIN)/pytest -m "not slow and not gpu"

test-unit: $(READY)
	$(BIN)/pytest tests/unit -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

docs: $(READY)
	$(BIN)/python docs/generate.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# In an environment of its own, because one of the peers changes how JupyterLab starts kernels.
benchmarks:
	$(PYTHON) -m venv .venv-benchmarks
	.venv-benchmarks/bin/pip install --quiet --constraint constraints.txt --editable ".[benchmarks]"
	.venv-benchmarks/bin/python benchmarks/run.py

stress: $(READY)
	$(BIN)/python benchmarks/stress.py
