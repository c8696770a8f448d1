PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.has-plot
	$(BIN)/python examples/snowfall.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal $(TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml that has been installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
