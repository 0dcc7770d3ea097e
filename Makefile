PYTHON ?= python3
CONFIG ?= serve_configs/fleet.yaml
BIN := .venv/bin

.PHONY: setup serve test lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

serve: setup
	@exec $(BIN)/spectre serve $(CONFIG)

test: setup
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
