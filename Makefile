# `make demo` and `make test` set up .venv themselves. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/minio/bin:$(PATH)

.PHONY: demo test lint minio benchmark

demo: .venv/installed
	$(BIN)/shards demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PHOTOS is a folder of JPEGs and COCO a COCO source. The peers get an environment of their own.
benchmark: .venv-bench/installed minio
	.venv-bench/bin/python -m benchmarks $(PHOTOS) $(COCO) $(ARGS)

.venv-bench/installed: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[vision]' -r benchmarks/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps mosaicml-streaming
	touch $@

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
