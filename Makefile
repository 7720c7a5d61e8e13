PYTHON ?= python3
VENV ?= .venv
# Tests spend much of their time waiting for brokers and workers. The slowest files start first.
PYTEST_FLAGS ?= -n 3 --dist loadfile --no-loadscope-reorder
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PACKAGING := pyproject.toml constraints.txt deploy/helm/dejavox/Chart.yaml

.PHONY: demo test lint lab benchmarks schemas

demo: $(VENV)/.core
	$(BIN)/dejavox demo $(if $(CLIPS),"$(CLIPS)")

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: lab
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(VENV)/.lab

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks

schemas: $(VENV)/.core
	$(BIN)/python -m dejavox_schemas schemas

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.core

$(VENV)/.benchmarks: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable '.[benchmarks]'
	touch $@

$(VENV)/.lab: $(PACKAGING) | $(BIN)/python
	$(PIP) --editable '.[dev,lab]'
	touch $@ $(VENV)/.dev $(VENV)/.core
