PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup
WHEELS ?= wheels
HOST_PYTHON ?= 3.12
HOST_PLATFORMS ?= manylinux_2_28_x86_64 manylinux2014_x86_64

.PHONY: help install run test test-slow chaos bench gpu-check gpu-wheels lint format reference package-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: .venv/installed ## Create .venv with the tested versions

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv/installed-openenv: .venv/installed # large, and only the tests need it
	$(BIN)/pip install --quiet --constraint constraints.txt openenv
	touch $@

.venv/installed-instructions: .venv/installed # likewise
	$(BIN)/pip install --quiet --constraint constraints.txt 'lm-eval[ifeval]'
	touch $@

.venv/installed-agents: .venv/installed # likewise
	$(BIN)/pip install --quiet --constraint constraints.txt openai-agents smolagents
	touch $@

.venv/installed-trackers: .venv/installed # likewise
	$(BIN)/pip install --quiet --constraint constraints.txt wandb mlflow-skinny trackio
	touch $@

run: install ## Train the demonstration; add overrides with ARGS='seed=1'
	$(BIN)/python -m exp.run $(ARGS)

test: .venv/installed-openenv .venv/installed-instructions ## Run the tests, but for the slow ones
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/installed-trackers .venv/installed-agents ## Run the tests that need several ranks, SLURM or a tracker
	$(PYTEST) -m slow $(ARGS)

chaos: install ## Kill runs, fill their disk, hang them and more, and check that nothing is lost
	OMP_NUM_THREADS=1 $(BIN)/python tests/support/chaos.py $(ARGS)

bench: install ## Compare speed and memory with an earlier commit and stock TRL (over half an hour on 2 cores)
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: ## Check parity, learning, resuming, memory and speed on a GPU; installs and downloads nothing
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

gpu-wheels: install ## Gather in wheels/ what gpu-check needs on a host that has torch and no network
	$(BIN)/pip download --quiet --no-deps --constraint constraints.txt --dest $(WHEELS) --only-binary :all: \
		--python-version $(HOST_PYTHON) $(HOST_PLATFORMS:%=--platform %) --requirement benchmarks/gpu_check/wheels.txt
	$(BIN)/pip wheel --quiet --no-deps --constraint constraints.txt --wheel-dir $(WHEELS) deepspeed antlr4-python3-runtime

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

reference: install ## Write docs/reference.md from the schema, conf/ and the code
	$(BIN)/python -m tools.reference

package-check: install ## Install from a wheel and from a git URL elsewhere, and train with each
	PYTHON=$(PYTHON) bash .ci/package-check
