PYTHON ?= python3
CONFIG ?= serve_configs/fleet.yaml
BIN := .venv/bin

# Modules are compiled as they are first imported. Without that cache, each of Ray's many processes
# would compile Ray and torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-vllm serve test test-extended lint

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@touch $@

# vLLM for the plugin's tests, in an environment of its own and without its CUDA packages.
setup-vllm: .venv/vllm/.installed

.venv/vllm/.installed: tests/vllm_plugin/excluded.txt constraints.txt | setup
	$(PYTHON) -m venv --without-pip .venv/vllm
	$(BIN)/pip --python .venv/vllm install --quiet --no-compile --constraint constraints.txt torch
	$(BIN)/uv pip install --quiet --python .venv/vllm --excludes tests/vllm_plugin/excluded.txt 'vllm==0.36.*' triton hatchling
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
