PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo install lint test test-all test-gpu gpu-check bench docs reference curves

demo: $(VENV)/.core
	$(BIN)/solo pretrain --config quickstart

install: $(VENV)/.all

lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(VENV)/.test
	$(PYTEST) -m "not matrix"

test-all: $(VENV)/.test
	SOLO_TEST_ALL=1 $(PYTEST)

test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -m gpu -rs

# Some parts alone: make gpu-check ARGS="tests dino"
gpu-check: $(VENV)/.test
	$(BIN)/python scripts/gpu_check.py $(ARGS)

# As in: make bench ARGS="views --images PHOTOS --peer-python ENV/bin/python"
bench: $(VENV)/.core
	$(BIN)/python scripts/bench.py $(ARGS)

# Open site/index.html. It needs no server.
docs: $(VENV)/.docs
	$(BIN)/python -m mkdocs build --strict

reference: $(VENV)/.core
	$(BIN)/python scripts/reference.py

curves: $(VENV)/.test
	SOLO_RENEW_CURVES=1 $(BIN)/python -m pytest tests/methods/test_curves.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[test]"
	touch $(VENV)/.core $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[docs]"
	touch $(VENV)/.core $@

$(VENV)/.all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[test,lint,docs]"
	touch $(VENV)/.core $(VENV)/.test $(VENV)/.docs $@
