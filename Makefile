# `make demo` and `make test` do all their own set-up.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
DATA ?= ../shared/data

.PHONY: demo test test-long quick lint wheel bench check-device

demo: $(VENV)/.installed
	@$(BIN)/stoker demo

# DeepSpeed looks for ninja on the PATH.
test test-long quick: export PATH := $(abspath $(BIN)):$(PATH)

# The tests' models are too small to gain from threads, so two processes share the files.
test test-long quick: export OMP_NUM_THREADS := 1
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

test: lint
	$(PYTEST) -m "not sweep"

# Long sweeps, and whole jobs on real data.
test-long: $(VENV)/.installed-dev
	$(PYTEST) -m sweep

# The loop and what it stands on, without the tasks.
quick: $(VENV)/.installed-dev
	$(PYTEST) -q -m "not slow and not sweep and not hub" $(addprefix tests/,engine callbacks optim kernels run cli)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy src/stoker/api.py  # The first run reads its stub instead.
	$(BIN)/lint-imports

# Installs a built wheel into a new venv, and runs the demo and each task there.
wheel: $(VENV)/.installed-dev
	$(BIN)/python scripts/check_wheel.py --pin "$(TORCH)"

# The main comparisons of docs/performance.md, on the files that it lists, in DATA. It takes about 20 minutes.
bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/classify_text.py $(DATA) --sides stoker trainer setfit frozen sklearn tfidf
	$(BIN)/python benchmarks/finetune.py $(DATA) --sets wikisql --contenders stoker trl-fastest
	$(BIN)/python benchmarks/race.py $(DATA)/tinyshakespeare.txt --plot runs/race.svg
	$(BIN)/python benchmarks/gpt2_update.py --warmup 1 --updates 2
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/startup.py $(DATA)/tinyshakespeare.txt
	$(BIN)/python benchmarks/loop_overhead.py

# Proves a GPU or a Mac in under 15 minutes, and writes runs/check-device.md.
check-device: $(VENV)/.installed-check
	$(BIN)/python benchmarks/check_device.py

$(VENV)/.installed: pyproject.toml $(wildcard src/stoker/kernels/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(PIP) "$(TORCH)"
	$(PIP) -e .
	$(BIN)/python -m compileall -q src
	@touch $@

# Not the dev set, whose DeepSpeed does not install everywhere. The check does without TRL.
$(VENV)/.installed-check: $(VENV)/.installed
	$(PIP) -e ".[accelerate,bitsandbytes,gguf,serve]" hypothesis pytest
	-$(PIP) trl
	@touch $@

$(VENV)/.installed-bench: $(VENV)/.installed-dev
	$(PIP) -e ".[bench]"
	@touch $@

# The two torch4keras releases are the tests' independent answer. They cannot share one site-packages.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e ".[all,dev]"
	for version in 0.0.9 0.3.4; do \
		$(PIP) --no-deps --upgrade --target $(VENV)/peers/torch4keras-$$version torch4keras==$$version || exit; \
	done
	@touch $@
