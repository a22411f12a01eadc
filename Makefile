# Each target first sets up what it needs: a virtual environment in VENV, with the engine that suits this machine.

PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
NVIDIA_GPUS = $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU')
ENGINE ?= $(if $(NVIDIA_GPUS),cuda,cpu)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(ENGINE)
OUTER_PATH := $(PATH)
# vLLM starts tools such as ninja by name.
export PATH := $(abspath $(BIN)):$(PATH)

# On a CPU, compiling takes minutes, and vLLM would claim nearly all memory for its KV cache.
SERVE_FLAGS_cpu := --enforce-eager --kv-cache-memory-bytes 2G
# The demo would cut a picture into 17 tiles, each of which takes a CPU seconds.
DEMO_FLAGS_cpu := --mm-processor-kwargs '{"size": {"longest_edge": 512}}'
INSTALL_FLAGS_cpu := --override tools/cpu-overrides.txt
SERVE_FLAGS := --host 127.0.0.1 --port $(PORT) $(SERVE_FLAGS_$(ENGINE))

.PHONY: help install serve lint format test test-all test-gpu gpu-tests

help:
	@echo 'make serve [MODEL=REF] [PORT=8000] [ARGS=FLAGS]   serve a GGUF file, or a small demo, on 127.0.0.1'
	@echo 'make test [ARGS=FLAGS]                            lint, then the quick tests'
	@echo 'make test-all [ARGS=FLAGS]                        lint, then every test'
	@echo 'make test-gpu [ARGS=FLAGS]                        test the kernels and a few engines on your GPU'
	@echo 'make install | lint | format'

install: $(INSTALLED)

serve: $(INSTALLED)
ifdef MODEL
	$(BIN)/vllm serve "$$MODEL" $(SERVE_FLAGS) $(ARGS)
else
	$(BIN)/python -m tools.demo_model
	@echo 'Once the log says "Application startup complete", paste either of these into another terminal:'
	@echo
	@echo "  $(abspath $(BIN))/python $(abspath examples/image_chat.py) --url http://127.0.0.1:$(PORT)/v1    # or add a PICTURE"
	@echo
	@echo "  curl http://127.0.0.1:$(PORT)/v1/chat/completions -H 'Content-Type: application/json' \\"
	@echo "    -d '"'{"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}'"'"
	@echo
	$(BIN)/vllm serve "$$($(BIN)/python -m tools.demo_model)" --served-model-name SmolVLM $(SERVE_FLAGS) $(DEMO_FLAGS_$(ENGINE)) $(ARGS)
endif

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'not slow' --numprocesses 2 --dist worksteal $(ARGS)

test-all: lint
	$(BIN)/pytest $(ARGS)

# PyPI has no vLLM for ROCm, so one that PYTHON already has comes first. The test tools go into a layer over it.
test-gpu:
	@PATH='$(OUTER_PATH)'; \
	if $(PYTHON) -c 'import sys, importlib.util; sys.exit(not importlib.util.find_spec("vllm"))'; then \
		$(PYTHON) tools/find_gpu.py && $(MAKE) gpu-tests ENGINE=own VENV=$(VENV)-own; \
	elif [ -n "$(NVIDIA_GPUS)" ]; then \
		$(MAKE) gpu-tests ENGINE=cuda; \
	else \
		echo 'No GPU was found by nvidia-smi, so nothing was tested. For ROCm, activate the environment that has vLLM.' >&2; \
		exit 1; \
	fi

gpu-tests: $(INSTALLED)
	@$(BIN)/python tools/find_gpu.py
	$(BIN)/python -m pytest -m '(gpu or end_to_end) and not slow' --numprocesses 2 --dist worksteal $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml tools/cpu-overrides.txt | $(BIN)/python
# A VENV that uv made has no pip.
	$(BIN)/python -m ensurepip > /dev/null
ifeq ($(ENGINE),own)
	PATH='$(OUTER_PATH)' $(PYTHON) tools/share_packages.py $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
else
	$(BIN)/python -m pip install --quiet uv
# Bytecode is compiled now because, where Python is told not to write any, every engine start would compile it again.
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode $(INSTALL_FLAGS_$(ENGINE)) --editable '.[dev,$(ENGINE)]'
endif
ifeq ($(ENGINE),cpu)
	$(BIN)/python tools/name_vllm.py
endif
	touch $@
