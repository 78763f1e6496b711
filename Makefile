PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
OLD_TRANSFORMERS := .venv/transformers-5.17
PINNED_VERSION := $(shell sed -n "s/^transformers==//p" constraints.txt)
COMMON_TESTS := $(addprefix .venv/sources/transformers-,5.17.0 $(PINNED_VERSION))

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python training/demo.py

# The tests that face Transformers run a second time on the oldest supported version.
test: .venv/installed-dev $(OLD_TRANSFORMERS) $(COMMON_TESTS)
	$(BIN)/python -m pytest -q -n 2
	PYTHONPATH=$(abspath $(OLD_TRANSFORMERS)) $(BIN)/python -m pytest -q -n 2 -p no:huggingface_hub tests/model tests/ecosystem -k "not triton"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --constraint constraints.txt --editable ".[dev]"
	touch $@

$(OLD_TRANSFORMERS): | $(BIN)/python
	$(PIP) --no-deps --target $@ transformers==5.17.0 "huggingface_hub<2" httpx httpcore

# ModelTesterMixin comes only with Transformers' source distribution.
.venv/sources/transformers-%: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary transformers --dest $(@D) transformers==$*
	tar -xzf $@.tar.gz -C $(@D) $(@F)/tests/test_modeling_common.py
	rm $@.tar.gz
