# Every target does its own set-up. It needs Linux and Python 3.11 or newer.
PYTHON ?= python3
# The release that the tests run on. SGLang's GPU build brings its own, into .venv-gpu.
TORCH ?= torch==2.13.0
BIN := .venv/bin
PIP := -m pip install --quiet
# SGLang is installed without bytecode, and each of its many processes would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-quick test-gpu lint bench

quickstart: .venv/.train
	$(BIN)/areal-hex launch quickstart

test: .venv/.dev .venv-sglang/.ready
	scripts/with_loopback_hostname.sh $(BIN)/pytest $(ARGS)

test-quick: .venv/.dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-gpu: .venv-gpu/.ready
	.venv-gpu/bin/pytest -m device --device cuda $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/against_trl.py $(ARGS)

.venv/.train: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) "$(TORCH)"
	$(BIN)/python $(PIP) -e ".[train]"
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.train
	$(BIN)/python $(PIP) -e ".[train,$*]"
	touch $@

.venv-sglang/.ready: scripts/sglang-cpu.txt
	$(PYTHON) -m venv .venv-sglang
	.venv-sglang/bin/python $(PIP) --no-compile "$(TORCH)"
	.venv-sglang/bin/python $(PIP) --no-compile --no-deps -r $< -e .
	touch $@

.venv-gpu/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/python $(PIP) -e ".[train,sglang,dev]"
	touch $@
