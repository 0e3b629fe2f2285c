# Each target sets up .venv by itself. To use an environment that you already have, such as one
# with torch_npu, name its interpreter; nothing is then installed unless you run `make install`:
#
#     make test PYTHON=python3
#     make demo IMAGE=photo.jpg

.PHONY: help demo test lint docs test-slow test-device test-oldest benchmark install clean

ifeq ($(origin PYTHON),command line)
DEMO_SETUP :=
DEV_SETUP :=
else
PYTHON := .venv/bin/python
DEMO_SETUP := .venv/.installed-demo
DEV_SETUP := .venv/.installed-dev
endif

# Several of the pinned versions need Python 3.11. On 3.10, only torch is pinned.
PINS = $(shell $(PYTHON) -c 'import sys; print("-c constraints.txt" if sys.version_info >= (3, 11) else "torch==2.13.0")')

# conda-forge has CPU builds of old versions of torch. CONDA may also be mamba or conda.
CONDA := micromamba
OLDEST := .venv-oldest
OLDEST_TORCH = $(shell sed -n 's/.*"torch>=\(.*\)",/\1/p' pyproject.toml)

# The folders that have tests with the `device` mark, less the files that need diffusers to load.
DEVICE_TESTS := tests/attention tests/backends tests/layers tests/models tests/parallel \
    tests/training tests/test_reference_case.py \
    --ignore tests/layers/test_rotary.py --ignore tests/models/test_diffusers_pipelines.py

# What is installed of torch, torch_npu and the other packages that are built for one torch.
KEEP_TORCH = $(shell $(PYTHON) -m pip list --format freeze --disable-pip-version-check | grep -iE '^torch([-_]npu|vision|audio)?==')

# Each of pytest's workers has a pool of ranks of its own. `WORKERS=` runs one test at a time.
WORKERS := -n 2 --dist loadfile

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: $(DEMO_SETUP) ## Classify a photograph with a pretrained ViT on 8 ranks
	$(PYTHON) examples/classify_image.py $(if $(IMAGE),"$(IMAGE)")

test: lint ## Check style, types and imports, then run the tests, which also build the manual
	$(PYTHON) -m pytest $(WORKERS) $(PYTEST_ARGS)

lint: $(DEV_SETUP) ## Only check style, types and imports
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command; lint_imports_command()'

docs: $(DEV_SETUP) ## Build the manual and the API reference into site/
	$(PYTHON) -m mkdocs build
	@echo "Open site/index.html"

test-slow: $(DEV_SETUP) ## Run the tests that need pretrained weights or minutes
	$(PYTHON) -m pytest -m slow $(WORKERS) $(PYTEST_ARGS)

test-device: $(DEV_SETUP) ## Run the parity tests on the device that MINDSPEED_MM_DEVICE names
	$(PYTHON) -m pytest -m "device and not slow" $(DEVICE_TESTS) $(PYTEST_ARGS)

test-oldest: $(OLDEST)/.installed ## Run the tests on the oldest supported torch
	$(OLDEST)/bin/python -m pytest $(WORKERS) $(PYTEST_ARGS)

benchmark: .venv-peers/.installed ## Time attention beside PyTorch, DeepSpeed and Megatron Core
	for axis in tp cp; do for link in unlimited slow; do \
	    .venv-peers/bin/python benchmarks/attention.py --$$axis 2 --link $$link --rounds 81 \
	        --output outputs/attention-$${axis}2-$$link || exit; \
	done; done

install: $(DEV_SETUP) ## Install the package and its development tools, and leave torch as it is
	$(if $(DEV_SETUP),,$(PYTHON) -m pip install -e ".[dev]" $(KEEP_TORCH))

clean: ## Remove .venv, build products and caches
	rm -rf .venv .venv-oldest .venv-peers build dist site *.egg-info .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

.venv/bin/python:
	python3 -m venv .venv

.venv/.installed-%: pyproject.toml constraints.txt | .venv/bin/python
	@echo "Installing the package with its '$*' extra into .venv"
	$(PYTHON) -m pip install --quiet --disable-pip-version-check $(PINS) -e ".[$*]"
	@touch $@

$(OLDEST)/bin/python:
	$(CONDA) create --yes --quiet --prefix $(abspath $(OLDEST)) --override-channels \
	    --channel conda-forge python=3.11 pip pytorch-cpu=$(OLDEST_TORCH)

$(OLDEST)/.installed: pyproject.toml constraints.txt | $(OLDEST)/bin/python
	grep -v '^torch==' constraints.txt > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet -c $(OLDEST)/constraints.txt -e ".[dev]" "torch==$(OLDEST_TORCH).*"
	@touch $@

# The peers are never our dependencies. DeepSpeed needs torch to be there before it builds.
.venv-peers/.installed: benchmarks/peers.txt pyproject.toml
	python3 -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch==2.13.0 ninja setuptools wheel -e ".[plot]"
	DS_BUILD_OPS=0 .venv-peers/bin/python -m pip install --quiet --no-build-isolation -r $<
	@touch $@
