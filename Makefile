PYTHON ?= python3
# Three even on two cores, since many tests wait for a server.
PARALLEL ?= --numprocesses 3 --dist loadfile
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard emberline/model/cpu/*.[ch])

.PHONY: run test test-slow test-localstack test-image test-gpu fuzz bench bench-gpu lint constraints

run: .venv/.run
	$(BIN)/emberline serve

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(PARALLEL)

test-localstack: .venv/.dev
	$(BIN)/pytest -m localstack

test-image: .venv/.dev
	$(BIN)/pytest -m image

# Runs each fuzz test for FUZZ_SECONDS, with capped memory.
fuzz: .venv/.dev
	FUZZ_SECONDS=$(or $(FUZZ_SECONDS),600) $(BIN)/pytest tests/fuzz -m '' -rP --numprocesses auto

# make bench ARGS='--help' says how to name peers.
bench: .venv/.run
	$(BIN)/python -m benchmarks.serving $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/python -m pytest tests/gpu -m gpu -rs

bench-gpu: .venv/.run
	$(BIN)/python -m benchmarks.gpu

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds. A local tag such as +cpu is dropped, so that any build of a release will do.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Emberline needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.run: $(SOURCES) | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.run
