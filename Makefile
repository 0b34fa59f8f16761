# Each target sets up what it needs, in $(VENV). EXTRA=gpu installs FBGEMM's CUDA build.
PYTHON ?= python3
VENV ?= .venv
EXTRA ?= cpu
BIN = $(VENV)/bin

.PHONY: install demo test lint benchmark

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(EXTRA),dev]"
	touch $@

# TorchRec asks for FBGEMM's CUDA build, which would replace the CPU one, so its needs are listed by hand.
$(VENV)/torchrec-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps torchrec==1.9.2
	$(BIN)/pip install --quiet torchmetrics==1.0.3 tensordict pyre-extensions iopath tqdm
	touch $@

demo: install
	$(BIN)/embank demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/torchrec-installed
	$(BIN)/python -m benchmarks.throughput
