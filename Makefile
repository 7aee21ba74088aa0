# `make demo` and `make test` do all their own set-up.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test quick lint wheel bench

demo: $(VENV)/.installed
	@$(BIN)/stoker demo

test: lint
	$(BIN)/pytest

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -q -m "not slow and not hub"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) -e .
	$(BIN)/python -m compileall -q src
	@touch $@

# The two torch4keras releases are the tests' independent answer. They cannot share one site-packages.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e ".[all,dev]"
	for version in 0.0.9 0.3.4; do \
		$(PIP) --no-deps --upgrade --target $(VENV)/peers/torch4keras-$$version torch4keras==$$version || exit; \
	done
	@touch $@
