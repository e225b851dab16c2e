PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest

.PHONY: run test drills

run: .venv/installed
	$(BIN)/python -m hf_ext.run recipes/sft_qlora.json

test: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 $(PYTEST) --numprocesses 2 --dist loadfile

# The seeded tests of kills, of sequences of commands and of ranks that differ, with many more draws.
drills: .venv/installed-test
	KILLS=50 SEQUENCES=100 HF_EXT_DRAWS=100 $(PYTEST) \
		tests/runner/test_kills.py tests/runner/test_objectives.py \
		tests/runner/test_nothing_is_lost.py tests/engines/test_drawn_runs.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# DeepSpeed's build looks for torch, so it comes second.
.venv/installed-test: .venv/installed
	$(INSTALL) --editable ".[test]"
	touch $@
