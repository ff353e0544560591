# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
CPP_FILES := $(shell find csrc -name '*.cpp' -o -name '*.h')

# Rebuilds only what changed. Test builds add AVX-512 kernels that run on any processor.
INSTALL := $(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint format install dev clean

demo: install
	$(BIN)/forerun generate HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--speculative-model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompt "Explain how a bicycle gear works."

test: dev
	$(BIN)/pytest

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP_FILES)

install: .venv/.installed
dev: .venv/.dev

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

.venv/.installed: .venv/.tools pyproject.toml $(NATIVE_SOURCES)
	$(INSTALL) -e .
	touch $@

# torch serves only the tests, where transformers is the oracle.
.venv/.dev: .venv/.tools pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/pip install -q torch==2.13.0
	$(INSTALL) -Ccmake.define.FORERUN_EMULATED_AVX512=ON -e '.[dev]'
	touch $@ .venv/.installed

clean:
	rm -rf .venv build
