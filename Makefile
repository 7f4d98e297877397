# Each target sets up its own virtual environment first.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
RANKS ?= 8
EXTRAS ?= dev$(if $(shell command -v nvidia-smi),$(COMMA)fa3)

COMMA := ,
RUN := $(VENV)/bin/python -m

# Every rank of every launch would compile the sources and tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint bench venv

test: $(VENV)/.ready
	$(RUN) pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: $(VENV)/.ready
	$(RUN) sp_attn.bench --nproc $(RANKS) $(ARGS)

venv: $(VENV)/.ready

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) pip install --quiet '$(TORCH)'
	$(RUN) pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
