PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Two files at a time, because a test spends much of its time waiting for ranks.
PARALLEL ?= --numprocesses 2 --dist loadfile

.PHONY: docs env lab test test-unit test-slow test-nccl test-gpu gpu-wheels lint benchmarks stress

env: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q distdebug
	touch $@

lab: $(READY)
	$(BIN)/distdebug lab $(LAB_OPTIONS)

# With a fixed hash seed, a cold start imports torch once instead of twice. The other tiers leave the seed free.
test: $(READY)
	PYTHONHASHSEED=0 $(BIN)/pytest $(PARALLEL) -m "not slow"

test-unit: $(READY)
	$(BIN)/pytest tests/unit -m "not slow"

test-slow: $(READY)
	$(BIN)/pytest $(PARALLEL) -m slow

# torch's CUDA build over a stand-in for CUDA and NCCL. It needs g++, and no GPU.
test-nccl: .venv-nccl/.ready
	PATH="$(CURDIR)/.venv-nccl/bin:$$PATH" PYTHONPATH="$(CURDIR)" tests/nccl/standin/run python -m pytest tests/nccl

.venv-nccl/.ready: tests/nccl/requirements.txt
	test -x .venv-nccl/bin/python || $(PYTHON) -m venv .venv-nccl
	.venv-nccl/bin/pip install --quiet torch==2.14.1 fairscale matplotlib numpy --requirement $<
	touch $@

# The same tests on real GPUs, with the torch that $(PYTHON) already has. Nothing is downloaded.
test-gpu: $(if $(wildcard .wheels/*.whl),.wheels/site)
	PATH="$(CURDIR)/.wheels/site/bin:$$PATH" PYTHONPATH="$(CURDIR):$(CURDIR)/.wheels/site" $(PYTHON) -m pytest tests/nccl

.wheels/site: $(wildcard .wheels/*.whl)
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ $^

# Gathers what test-gpu needs apart from torch and numpy, for a GPU machine that is offline. Copy .wheels/ there.
GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --dest .wheels --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach glibc,2_5 2_17 2_28,--platform manylinux_$(glibc)_x86_64) --requirement tests/nccl/requirements.txt
	$(PYTHON) -m pip wheel --quiet --wheel-dir .wheels --no-deps fairscale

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
