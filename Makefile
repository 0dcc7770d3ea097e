PYTHON ?= python3
CONFIG ?= serve_configs/fleet.yaml
BIN := .venv/bin

# Modules are compiled as they are first imported. Without that cache, each of Ray's many processes
# would compile Ray and torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-extended lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

serve: setup
	@exec $(BIN)/spectre serve $(CONFIG)

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup -m "not extended" --durations=20

test-extended: setup
	$(BIN)/pytest -m extended

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
