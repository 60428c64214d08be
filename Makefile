# Any Python will do here. It only installs uv, which finds or fetches the one in .python-version.
PYTHON ?= python3
VERSION := $(shell cat .python-version)
BIN := .venv/bin
READY := .venv/.installed
OWN_UV := .uv/bin/uv
WORKING_UV := $(shell for uv in uv $(OWN_UV); do $$uv --version >/dev/null 2>&1 && echo $$uv && break; done)
UV := $(or $(WORKING_UV),$(OWN_UV))
VENV_FITS := $(findstring Python $(VERSION).,$(shell $(BIN)/python --version 2>/dev/null))

.PHONY: demo test test-slow lint bench gpu rebuild

demo: $(READY)
	$(BIN)/cgnc demo

test: $(READY)
	$(BIN)/pytest -m 'not slow' $(ARGS)

# Several nodes, faults, the browser, and training on Ray.
test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# With the torch, torchvision and timm that the machine has: nothing is installed or downloaded.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no CUDA GPU.')"
	$(PYTHON) -m unittest tests.test_cuda
	$(PYTHON) -m benchmarks network

# uv's own environment is made from outside the checkout. Inside, pyenv obeys .python-version and may find no Python.
# Bytecode is compiled now, or every Ray worker that may not write it would compile torch again.
$(READY): pyproject.toml $(if $(VENV_FITS),,rebuild)
ifeq ($(WORKING_UV),)
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
endif
ifeq ($(VENV_FITS),)
	$(UV) venv --quiet --clear --python $(VERSION) .venv
endif
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@
