PYTHON ?= python3
BIN := .venv/bin
# Modules are byte-compiled as they are first imported (see below), and that must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install train test lint docs

install: .venv/installed

train: install
	$(BIN)/python train.py configs/base.yaml $(ARGS)

test: .venv/installed-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m rampbert.config.generate_docs docs/config.md

# Byte-compiling every installed module would double the time to install; Python compiles the few it imports.
.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile -e '.[dev]' --config-settings editable_mode=compat
	touch $@
