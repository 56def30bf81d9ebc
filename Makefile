PYTHON ?= python3
BIN := .venv/bin

.PHONY: help install run test lint format package-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-14s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: .venv/installed ## Create .venv with the tested versions

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

run: install ## Train the quickstart; add overrides with ARGS='seed=1'
	$(BIN)/python -m exp.run $(ARGS)

test: install ## Run the tests
	$(BIN)/python -m pytest $(ARGS)

lint: install ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install ## Format the code
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

package-check: install ## Install from a wheel and from a git URL elsewhere, and train with each
	PYTHON=$(PYTHON) bash .ci/package-check
