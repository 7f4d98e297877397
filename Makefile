# Each target sets up its own virtual environment first.
PYTHON ?= python3
VENV ?= .venv
HAS_GPU := $(shell command -v nvidia-smi)
# Only 2.11 has run on a GPU.
TORCH ?= torch==$(if $(HAS_GPU),2.11.0,2.13.0)
RANKS ?= 8
EXTRAS ?= dev$(if $(HAS_GPU),$(COMMA)fa3$(COMMA)fla)

COMMA := ,
RUN := $(VENV)/bin/python -m
READY := $(VENV)/.ready-$(firstword $(shell echo '$(TORCH) $(EXTRAS)' | cksum))

# pip compiles nothing, since few modules are ever imported. So keep what imports compile, or every rank repeats it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint bench sweep venv

# One thread each: beside a launch, OpenMP's threads spin while they wait for a core.
test: $(READY)
	OMP_NUM_THREADS=1 $(RUN) pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) mypy

bench: $(READY)
	$(RUN) sp_attn.bench --nproc $(RANKS) $(ARGS)

sweep: $(READY)
	$(RUN) benchmarks.sweep.diffusion $(ARGS)
	HF_HUB_OFFLINE=1 $(RUN) benchmarks.sweep.language $(ARGS)

venv: $(READY)

$(READY): pyproject.toml
	rm -f $(VENV)/.ready*
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet --no-compile '$(TORCH)'
	$(RUN) pip install --quiet --no-compile --editable '.[$(EXTRAS)]'
	touch $@
