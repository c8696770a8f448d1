PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

NEWEST_VENV ?= .venv-newest
# About 90 seconds that cover tracing, saving, a story and a latent.
NEWEST_TESTS ?= \
	tests/models/test_current_function.py \
	tests/fitting/test_released_files.py \
	tests/models/test_reference_stories.py::test_censored_lifetimes \
	tests/models/test_random_effects.py::test_sleepstudy

.PHONY: demo test test-newest lint bench

demo: $(VENV)/.has-plot
	$(BIN)/python examples/snowfall.py

# Every core has a worker, so threads within NumPy would only compete with them.
test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -rfEs -n auto --dist worksteal $(TESTS)

# The newest JAX needs Python 3.12 or later. Set NEWEST_PYTHON to choose the interpreter.
test-newest: $(NEWEST_VENV)/bin/python
	$< -m pip install --quiet --upgrade --editable ".[test]" jax jaxlib
	@$< -c "import jax, platform; print('Python', platform.python_version(), 'with jax', jax.__version__)"
	$< -m pytest -q -rfEs $(NEWEST_TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(NEWEST_VENV)/bin/python:
	python="$(NEWEST_PYTHON)"; \
	[ -n "$$python" ] || python="$$($(PYTHON) tests/newest_python.py $(NEWEST_VENV)-python)" && \
	"$$python" -m venv --clear $(NEWEST_VENV)

# One stamp for each extra of pyproject.toml that has been installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
