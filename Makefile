# `make demo` and `make test` set up .venv themselves. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/minio/bin:$(PATH)

.PHONY: demo test lint minio

demo: .venv/installed
	$(BIN)/shards demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Optional: with MinIO on the PATH the S3 tests use it instead of moto's server.
minio: .tools/minio/bin/minio

.tools/minio/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/minio --channel conda-forge minio-server

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
