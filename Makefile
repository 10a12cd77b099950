PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: env lab test test-slow test-gpu lint benchmarks

env: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

lab: $(READY)
	$(BIN)/distdebug lab $(LAB_OPTIONS)

test: $(READY)
	$(BIN)/pytest -m "not slow and not gpu"

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(READY)
	$(BIN)/python benchmarks/run.py
