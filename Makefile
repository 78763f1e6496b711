# The tests need onnxruntime, which has no build for Python 3.15 yet. The package itself runs on both.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Only what is imported gets compiled, once. Many images forbid that, and each new process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
OLD_TRANSFORMERS := .venv/transformers-5.17
PINNED_VERSION := $(shell sed -n "s/^transformers==//p" constraints.txt)
COMMON_TESTS := $(addprefix .venv/sources/transformers-,5.17.0 $(PINNED_VERSION))

GPU_PARTS := gpu-tests gpu-speed gpu-recall gpu-text gpu-large gpu-decoding gpu-books gpu-shakespeare

PYTEST := -m pytest -q -n 2 --dist loadfile
MODEL_API := cache checkpoints embeddings generation generation_in_batches generate_with_state gradient_checkpointing \
	initialisation loss many_streams outputs precision remote_code replay
FACING_TRANSFORMERS := $(MODEL_API:%=tests/model/test_%.py) tests/ecosystem tests/hub/test_loading.py \
	tests/hub/test_scoring.py tests/test_formats.py tests/train/test_peers.py

.PHONY: demo test lint gpu gpu-present $(GPU_PARTS)

demo: .venv/installed
	$(BIN)/python training/demo.py

# The tests that face Transformers run a second time on the oldest supported version.
test: .venv/installed-dev $(OLD_TRANSFORMERS) $(COMMON_TESTS)
	$(BIN)/python $(PYTEST)
	PYTHONPATH=$(abspath $(OLD_TRANSFORMERS)) $(BIN)/python $(PYTEST) $(FACING_TRANSFORMERS) -k "not (triton or onnx or long_stream)"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# What needs a GPU, most important first. Each part is stopped after nine minutes, and a study goes on when run again.
# `make gpu GPU_PYTHON=python3` uses an environment that you have set up. The studies read BOOKS and BOOKS_VALID.
GPU_PYTHON ?= $(BIN)/python
ON_GPU := timeout 540 $(GPU_PYTHON) -m
RECORDS := --output_dir evaluation/results

gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

$(GPU_PARTS): gpu-present

gpu-present: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/installed-dev)
	@$(GPU_PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA device here.')"

gpu-tests:
	$(ON_GPU) pytest -q -n 4 tests/kernels tests/model tests/train -k "(triton or cuda or gpu) and not past_two"

gpu-large:
	$(ON_GPU) pytest -q tests/kernels -k past_two

gpu-speed:
	TRICORE_BACKEND=triton $(ON_GPU) evaluation.benchmark --only "text block"

gpu-decoding:
	TRICORE_BACKEND=triton $(ON_GPU) evaluation.benchmark --only "mutation track$$|Stream|generate:|prefill"

gpu-recall:
	$(ON_GPU) evaluation.equal_state --jobs 6 $(RECORDS)

gpu-text:
	$(if $(BOOKS),$(ON_GPU) evaluation.time_to_loss "$(BOOKS)" "$(BOOKS_VALID)" --jobs 6 $(RECORDS),@echo "Skipped $@: set BOOKS and BOOKS_VALID.")

gpu-books:
	$(if $(BOOKS),$(ON_GPU) evaluation.language books "$(BOOKS)" --validation_text "$(BOOKS_VALID)" --jobs 4 $(RECORDS),@echo "Skipped $@: set BOOKS and BOOKS_VALID.")

gpu-shakespeare:
	$(if $(SHAKESPEARE),$(ON_GPU) evaluation.language nanogpt_gpu "$(SHAKESPEARE)" --jobs 4 $(RECORDS),@echo "Skipped nanoGPT's GPU setting: set SHAKESPEARE.")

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
