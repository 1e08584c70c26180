PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

# A slim Linux image lacks the libGL that the usual OpenCV needs.
MEND_OPENCV := $(BIN)/python -c 'import cv2' 2>/dev/null || $(PIP) --force-reinstall --no-deps opencv-python-headless

.PHONY: benchmark setup test test-gpu lint

# DATA, LIMIT and BUDGET reach the shell as variables, so a path may hold spaces or quotes.
benchmark: .venv/detectors-installed
	@$(BIN)/detbench $(if $(BUDGET),search --budget "$$BUDGET",run --survey) $${DATA:+--data "$$DATA"} $${LIMIT:+--limit "$$LIMIT"} $(ARGS)

setup: .venv/tools-installed

test: setup
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# It installs and downloads nothing. Without a .venv it uses $(PYTHON).
test-gpu: export DETBENCH_OFFLINE = 1
test-gpu: HERE = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
test-gpu:
	$(HERE) -c 'from detbench_plugins.pytorch.detector import require_device as r; r("cuda")'
	$(HERE) -m pytest -m gpu -n 4
	$(HERE) benchmarks/gpu.py $${DATA:+--data "$$DATA"} $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/detectors-installed: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[all]'
	@$(MEND_OPENCV)
	@touch $@

.venv/tools-installed: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[all,bench,dev]'
	@$(MEND_OPENCV)
	@touch $@ .venv/detectors-installed
