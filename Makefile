PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: run test

run: .venv/installed
	$(BIN)/python -m hf_ext.run recipes/sft_qlora.json

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# DeepSpeed's build looks for torch, so it comes second.
.venv/installed-test: .venv/installed
	$(INSTALL) --editable ".[test]"
	touch $@
