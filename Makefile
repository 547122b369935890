PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick long lint

demo: .venv/.installed
	$(BIN)/slidelake demo
	@echo "For those commands, first: source $(BIN)/activate"

test: quick
	$(BIN)/pytest -m "ray and not long"

quick: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not ray and not long" --numprocesses 2 --dist loadfile

long: .venv/.installed
	$(BIN)/pytest -m long
	$(BIN)/python -m tests.runtime.kills 100

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
