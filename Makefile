# Every target does its own set-up, with uv. It needs Linux and any python3, to install uv with.
# uv uses an installed Python of the right release, or else downloads one. Either may be a path.
PYTHON ?= $(file < .python-version)
# SGLang has no build for a newer one.
SGLANG_PYTHON ?= 3.13
UV := .venv-uv/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --python
PYTEST := scripts/with_loopback_hostname.sh $(BIN)/pytest
# uv installs no bytecode, and each of a run's many processes would compile it anew.
unexport PYTHONDONTWRITEBYTECODE

# $(call venv,folder,release,variable). pyenv hides the releases that it was not asked for.
venv = PYENV_VERSION=$2 $(UV) venv --quiet --clear --seed --python $2 $1 || { \
	echo "$1 needs Python $2. Install it, or name one with: make $3=/path/to/python" >&2; exit 2; }

.PHONY: quickstart test test-quick test-gpu chaos lint bench

quickstart: .venv/.train
	$(BIN)/areal-hex launch quickstart

test: .venv/.dev .venv-sglang/.ready
	$(PYTEST) -m "not chaos" -n 2 $(ARGS)

test-quick: .venv/.dev
	$(BIN)/pytest -m "not slow" $(ARGS)

test-gpu: .venv-gpu/.ready
	.venv-gpu/bin/pytest -m device --device cuda $(ARGS)

chaos: .venv/.dev .venv-sglang/.ready
	$(PYTEST) -m chaos -s $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.bench
	$(BIN)/python benchmarks/against_trl.py $(ARGS)

$(UV):
	python3 -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

.venv/.made: .python-version | $(UV)
	@$(call venv,.venv,$(PYTHON),PYTHON)
	touch $@

.venv/.train: .venv/.made pyproject.toml
	$(INSTALL) .venv --prerelease disallow -e ".[train]"
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.train
	$(INSTALL) .venv --prerelease disallow -e ".[train,$*]"
	touch $@

.venv-sglang/.ready: scripts/sglang-cpu.txt | $(UV)
	@$(call venv,.venv-sglang,$(SGLANG_PYTHON),SGLANG_PYTHON)
	$(INSTALL) .venv-sglang --no-deps -r $< -e .
	touch $@

.venv-gpu/.ready: pyproject.toml | $(UV)
	@$(call venv,.venv-gpu,$(SGLANG_PYTHON),SGLANG_PYTHON)
	$(INSTALL) .venv-gpu --prerelease allow -e ".[train,sglang,dev]"
	touch $@
