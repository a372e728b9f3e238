# Each target sets up what it needs in .venv. The kernels need Python 3.12; 3.11 runs on XLA.
PYTHON ?= $(shell for p in python3.12 python3.13 python3; do $$p -c '' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
BIN := $(VENV)/bin
comma := ,
CUDA := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),$(comma)cuda)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint .ci/constraints.txt

# The tests run JAX's CUDA plugin over a mock driver. With no GPU it gets a folder of its own,
# because JAX tries to start CUDA wherever it finds the plugin.
INSTALL_PLUGIN = release=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(INSTALL) --no-deps --target $(VENV)/cuda-plugin \
	jax-cuda13-plugin==$$release jax-cuda13-pjrt==$$release nvidia-cuda-nvcc nvidia-nvvm

# The plug-ins are tested against the engines' released wheels, without their dependencies.
RELEASES := $(addprefix sglang-,0.5.19 0.5.20 0.5.21 0.5.22 0.5.23 1.0.1) vllm-0.35.0 vllm-0.36.0
ENGINES := $(addprefix $(VENV)/engines/,$(RELEASES) shared)

# Without bytecode, every test process would compile JAX and torch from source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test engines lint notebooks bench figures

demo: $(VENV)/.base
	$(BIN)/jaxgdn demo

test: $(VENV)/.dev $(if $(filter Linux,$(shell uname)),engines)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 12 --dist worksteal $(ARGS)

engines: $(ENGINES)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Runs the notebooks and stores their outputs in them.
notebooks: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

bench: $(VENV)/.dev
	$(BIN)/jaxgdn bench $(ARGS)

# Runs the benchmark's PARTS, and rewrites the tables, the chart and the notebooks' plots.
figures: $(VENV)/.dev engines
	$(BIN)/python -m benchmarks.figures $(PARTS) $(addprefix --peer ,$(PEERS))
	$(MAKE) notebooks

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.base: pyproject.toml .ci/constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.$(if $(CUDA),[cuda])'
	@touch $@

$(VENV)/.dev: pyproject.toml .ci/constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev,notebooks,torch,triton$(CUDA)]'
ifeq ($(CUDA)$(shell uname),Linux)
	$(INSTALL_PLUGIN)
endif
	@touch $@

$(VENV)/engines/shared: | $(BIN)/uv
	$(INSTALL) --target $@ einops msgspec pydantic

$(VENV)/engines/%: | $(BIN)/uv
	$(INSTALL) --no-deps --python-version 3.12 --python-platform x86_64-manylinux_2_34 \
		--target $@.part $(subst -,==,$*)
	@mv $@.part $@
