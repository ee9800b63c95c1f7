# Every target installs what it needs into a virtual environment.

PYTHON_VERSION := $(shell cat .python-version)
# Without that Python on the PATH, uv downloads it.
ifndef PYTHON
ifeq ($(shell python$(PYTHON_VERSION) -c 'print(1)' 2>/dev/null),1)
PYTHON := python$(PYTHON_VERSION)
else
UV := $(or $(shell command -v uv 2>/dev/null),.venv-uv/bin/uv)
PYTHON := $(UV) run --no-project --python $(PYTHON_VERSION) python
endif
endif
BIN := .venv/bin
# The JAX build to install: cuda12, cuda13, tpu, or empty for the CPU.
COMPUTE_CAPABILITIES := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]')
ACCELERATOR ?= $(if $(COMPUTE_CAPABILITIES),cuda12)
# cuDNN 9.11 dropped the GPUs before Turing, such as the V100 and the P100.
LEGACY_GPU := $(filter 5.% 6.% 7.0 7.2,$(COMPUTE_CAPABILITIES))
CUDNN := $(if $(and $(LEGACY_GPU),$(filter cuda12,$(ACCELERATOR))),"nvidia-cudnn-cu12<9.11")
# PyTorch's CUDA libraries would overwrite JAX's, so with an accelerator it has its own environment.
PYTORCH_VENV := $(if $(ACCELERATOR),.venv-pytorch,.venv)

.PHONY: demo isic2018 test test-slow lint install pytorch compare gpu-check gpu-report gpu-compile-check

demo: install
	$(BIN)/sslkd train --config=demo --workdir=runs/demo

# From a clone to the paper's run. SOURCE=DIRECTORY reads the official files from disk.
isic2018: install
	$(BIN)/sslkd prepare isic2018 --out=data/isic2018 $(if $(SOURCE),--source="$(SOURCE)")
	$(BIN)/sslkd train --config=isic2018 --workdir=runs/isic2018

test: .venv/.dev
	$(BIN)/pytest -q -n 2 $(TESTS)

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 -m slow $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compare: install pytorch
	$(BIN)/python benchmarks/compare.py --python=$(PYTORCH_VENV)/bin/python $(ARGS)

gpu-check: install pytorch
	$(BIN)/python benchmarks/gpu_check.py --python=$(PYTORCH_VENV)/bin/python \
		--data="$(DATA)" --splits="$(SPLITS)" $(if $(PARTS),--parts $(PARTS)) $(ARGS)

# These two compile for an H100 on any Linux machine, and use no GPU even if there is one.
GPU_REPORT := JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 .venv-cuda/bin/python benchmarks/gpu_report.py

gpu-report: .venv-cuda/.base
	$(GPU_REPORT) $(if $(OUT),--out="$(OUT)") $(ARGS)

gpu-compile-check: .venv-cuda/.base
	$(GPU_REPORT) --models all
	$(GPU_REPORT) --methods all --tasks train --models resnet6 --set data.image_size=64

install: .venv/.base

# PyTorch and timm, for the parity tests and the benchmarks.
pytorch: $(PYTORCH_VENV)/.pytorch

.venv/.base: pyproject.toml | $(UV)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".$(if $(ACCELERATOR),[$(ACCELERATOR)])" $(CUDNN)
	touch $@

.venv/.dev .venv/.pytorch: .venv/.%: .venv/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

.venv-pytorch/.pytorch: | $(UV)
	$(PYTHON) -m venv .venv-pytorch
	.venv-pytorch/bin/pip install --quiet timm
	touch $@

.venv-cuda/.base: pyproject.toml | $(UV)
	$(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --editable ".[cuda13]"
	touch $@

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
