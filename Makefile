PYTHON ?= python3
BIN := .venv/bin

.PHONY: benchmark setup test lint

# DATA, LIMIT and BUDGET reach the shell as variables, so a path may hold spaces or quotes.
benchmark: .venv/detectors-installed
	@$(BIN)/detbench $(if $(BUDGET),search --budget "$$BUDGET",run --survey) $${DATA:+--data "$$DATA"} $${LIMIT:+--limit "$$LIMIT"} $(ARGS)

setup: .venv/tools-installed

test: setup
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/detectors-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[all]'
	@touch $@

.venv/tools-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[all,bench,dev]'
	@touch $@ .venv/detectors-installed
