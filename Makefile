# Each target installs what it needs into $(VENV). Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard native/*)
# One more than the cores, since many tests wait for a disk, a server or a timeout.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(os.cpu_count() + 1)')
# The tests start hundreds of interpreters, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

CONDA = $(or $(shell command -v micromamba || command -v mamba || command -v conda),\
  $(error $@ comes from conda-forge, so install micromamba, mamba or conda first))
conda-forge = "$(CONDA)" create --yes --quiet --prefix "$(CURDIR)/.tools/$1" --override-channels -c conda-forge $2

.PHONY: demo test test-gpu test-transformers test-trainers lint soak bench peers cuda-compiler minio rclone azurite clean

demo: $(VENV)/installed-examples
	@$(BIN)/python examples/demo.py

test: $(VENV)/installed-test
	$(BIN)/python -m pytest -n $(WORKERS) --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(ARGS)

# It uses the JAX that $(PYTHON) has, which must be a CUDA build, and needs pytest, hypothesis and flashbax there.
test-gpu:
	JAXCKPT_GPU=$(or $(JAXCKPT_GPU),required) XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON) -m pytest tests/gpu $(ARGS)

# PyTorch and transformers get an environment of their own, since they pin libraries that the tests use.
test-transformers: $(VENV)/installed-test .tools/transformers/installed
	$(BIN)/python -m pytest tests/examples/check_transformers.py $(ARGS)

.tools/transformers/installed:
	$(PYTHON) -m venv .tools/transformers
	.tools/transformers/bin/python -m pip install --quiet --no-compile torch==2.13.0 transformers
	@touch $@

# Tunix and MaxText need Python 3.12, and each needs another JAX.
PYTHON312 ?= $(or $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null),.tools/python3.12/bin/python)
TRAINERS := .tools/tunix/installed .tools/maxtext/installed

test-trainers: $(VENV)/installed-test $(TRAINERS)
	$(BIN)/python -m pytest -n 2 tests/examples/check_trainers.py $(ARGS)

$(TRAINERS): .tools/%/installed: tests/examples/trainers/%.txt pyproject.toml | $(BIN)/uv $(PYTHON312)
	$(BIN)/uv venv --quiet --clear --python $(PYTHON312) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r pyproject.toml -r $<
	@touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

lint: $(VENV)/installed-test $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/installed-test
	JAXCKPT_SOAK=1 $(BIN)/python -m pytest -n auto --dist worksteal tests/reliability tests/sources tests/native $(ARGS)

bench: $(VENV)/installed-test peers
	$(BIN)/python -m bench $(ARGS)

peers: .tools/peers/installed

.tools/peers/installed:
	$(PYTHON) -m venv .tools/peers
	.tools/peers/bin/python -m pip install --quiet --no-compile torch==2.13.0 numpy safetensors \
	  ztensor==2.1.2 fastsafetensors==0.5.0 runai-model-streamer==0.18.0 zipnn==0.5.4
	@touch $@

# XLA's CUDA plugin must be of JAX's own version. It stays out of $(VENV), where JAX would look for a GPU.
cuda-compiler: $(VENV)/installed-test
	v=$$($(BIN)/python -c 'import jax; print(jax.__version__)'); [ -e .tools/cuda-$$v/installed ] || { \
	  $(BIN)/python -m pip install --quiet --no-compile --no-deps --upgrade --target .tools/cuda-$$v \
	    jax-cuda12-plugin==$$v jax-cuda12-pjrt==$$v nvidia-cuda-nvcc-cu12 && touch .tools/cuda-$$v/installed; }

minio: .tools/minio/bin/minio

.tools/minio/bin/minio:
	$(call conda-forge,minio,minio-server)

rclone: .tools/rclone/bin/rclone

.tools/rclone/bin/rclone:
	$(call conda-forge,rclone,rclone libfuse3)

azurite: .tools/azurite/node_modules/.bin/azurite-blob

.tools/azurite/node_modules/.bin/azurite-blob:
	npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts --prefix .tools/azurite azurite@3

.tools/node/bin/npm:
	$(call conda-forge,node,nodejs=22)

.tools/python%/bin/python:
	$(call conda-forge,python$*,python=$*)

clean:
	rm -rf $(VENV) build dist *.egg-info jaxckpt/_native*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
