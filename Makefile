PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint

demo: .venv/.installed
	$(BIN)/slidelake demo

test: quick
	$(BIN)/pytest -m ray

quick: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not ray" --numprocesses 2 --dist loadfile

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
