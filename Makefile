# `make demo` and `make test` set up .venv themselves. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/minio/bin:$(CURDIR)/.tools/azurite/bin:$(PATH)
CORE := $(wildcard shards/native/*.c shards/native/*.h)
PACKAGE := pyproject.toml setup.py $(CORE)

.PHONY: demo test test-without-core test-minimums soak sanitize fuzz lint minio azurite benchmark
.PHONY: test-interleavings test-templates smolvlm test-gpu benchmark-gpu wheel test-wheel reference site
.PHONY: test-arm

demo: .venv/installed
	$(BIN)/shards demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-without-core: .venv/installed-dev
	SHARDS_NO_CORE=1 $(BIN)/pytest -n 2 --dist loadfile --ignore tests/native $(ARGS)

# The usual tests follow some pairs of actors only through two switches from one to the other.
test-interleavings: .venv/installed-dev
	SHARDS_TEST_EVERY_INTERLEAVING=1 $(BIN)/pytest -n 2 tests/editing/test_interleavings.py $(ARGS)

# The usual tests take ten of the chat templates in TRL's package.
test-templates: .venv/installed-dev
	SHARDS_TEST_EVERY_TEMPLATE=1 $(BIN)/pytest -n 2 tests/tokens/test_templates.py $(ARGS)

# The tests of Loader(device=...) and a job with NCCL. DEVICE=cpu tries the job with gloo.
DEVICE ?= cuda

test-gpu: .venv/installed-dev
	SHARDS_TEST_DEVICE=$(DEVICE) $(BIN)/pytest tests/reader/test_devices.py $(ARGS)

# The tests again, with the oldest release of each dependency that pyproject.toml allows. The
# Hugging Face libraries need later ones, so their tests run apart: transformers 4.57 must
# tokenise, and its Trainer must be refused when it resumes. That torchvision has no keypoints.
test-minimums: .venv-minimums/installed .venv-transformers4/installed
	PATH="$(CURDIR)/.venv-minimums/bin:$$PATH" pytest -n 2 --dist loadfile \
		-k "not test_frameworks and not test_old_trainer and not runs[migrating] \
		and not runs[language-models] and not pixel_inputs and not objects_follow_as_in_torchvision" \
		--ignore tests/tokens $(ARGS)
	.venv-minimums/bin/pytest tests/tokens/test_packing.py $(ARGS)
	.venv-transformers4/bin/pytest tests/integration/test_old_trainer.py \
		tests/tokens/test_chats.py tests/tokens/test_converting.py tests/tokens/test_existing.py $(ARGS)

.venv-minimums/installed: $(PACKAGE)
	$(PYTHON) -m venv --clear .venv-minimums
	sed -nE '/^dependencies/,/^]/p; /^(audio|azure|gcs|video) =/p' pyproject.toml \
		| grep -oE '[a-z0-9-]+>=[0-9.]+' | tr '>' = > $(@D)/pins.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/pins.txt --editable '.[dev]'
	touch $@

# With all of `dev`, pip goes back to a release of `datasets` that breaks the Trainer's import.
.venv-transformers4/installed: $(PACKAGE)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[text]' 'transformers==4.57.*' \
		accelerate hypothesis pytest pytest-timeout
	touch $@

SOAK_SECONDS ?= 600
SOAK_SEED ?= 0

soak: .venv/installed-dev
	$(BIN)/python -m tests.soak $(SOAK_SECONDS) $(SOAK_SEED)

# The core under AddressSanitizer and UndefinedBehaviorSanitizer. These two need Linux and GCC.
# Python's own allocator would hide overruns, and Python leaves memory unfreed when it exits.
SANITIZED := build/sanitized/_core.abi3.so
WITH_SANITIZERS = SHARDS_TEST_CORE=$(SANITIZED) PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)"
FUZZ_SECONDS ?= 300
FUZZ_SEED ?= 0

sanitize: $(SANITIZED)
	$(WITH_SANITIZERS) $(BIN)/pytest --capture=sys tests/native $(ARGS)

fuzz: $(SANITIZED)
	$(WITH_SANITIZERS) $(BIN)/python -m tests.native.fuzz $(FUZZ_SECONDS) $(FUZZ_SEED) $(ARGS)

$(SANITIZED): $(CORE) | .venv/installed-dev
	mkdir -p $(@D)
	$(CC) -shared -fPIC -O1 -g -Wall -Wextra -Wno-unused-parameter -Werror \
		-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
		-DPy_LIMITED_API=0x030B0000 \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(filter %.c,$(CORE)) -ljpeg -lm -o $@

# The core for 64-bit Arm, under QEMU, against this machine's. It needs Debian on x86.
test-arm: .venv/installed-dev build/arm/fetched
	tools/check_arm.sh build/arm $(ARGS)

build/arm/fetched: tools/fetch_arm.sh | .venv/installed-dev
	tools/fetch_arm.sh $(@D)
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# DATA is a folder of real files: ARGS=--help says which. The peers get an environment of their own.
benchmark: .venv-bench/installed minio
	.venv-bench/bin/python -m benchmarks $(DATA) $(ARGS)

benchmark-gpu: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks.gpu $(PHOTOS) --device $(DEVICE) $(ARGS)

.venv-bench/installed: $(PACKAGE) benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable '.[audio,video,vision]' -r benchmarks/requirements.txt
	.venv-bench/bin/pip install --quiet --no-deps mosaicml-streaming
	touch $@

# A source package, and from it a wheel for this machine that carries libjpeg-turbo.
wheel: .venv-tools/installed
	rm -rf dist build/wheel
	.venv-tools/bin/python -m build --outdir build/wheel .
	PATH="$(CURDIR)/.venv-tools/bin:$$PATH" python tools/repair_wheel.py build/wheel/*.whl dist
	cp build/wheel/*.tar.gz dist

test-wheel: wheel
	PYTHON=$(PYTHON) tools/check_packages.sh

reference: .venv/installed-dev
	$(BIN)/python -m tools.reference

site: reference .venv-tools/installed
	.venv-tools/bin/mkdocs build --strict --quiet

.venv-tools/installed: tools/requirements.txt
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/pip install --quiet -r $<
	touch $@

# Optional: with MinIO on the PATH the S3 tests use it instead of moto's server.
minio: .tools/minio/bin/minio

.tools/minio/bin/minio:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/minio --channel conda-forge minio-server

# Optional: without Azurite on the PATH, the tests of Azure skip. It gets a Node.js of its own.
azurite: .tools/azurite/bin/azurite-blob

.tools/azurite/bin/azurite-blob:
	micromamba create --quiet --yes --prefix $(CURDIR)/.tools/azurite --channel conda-forge 'nodejs>=22'
	.tools/azurite/bin/npm install --global --prefix $(CURDIR)/.tools/azurite --ignore-scripts \
		--no-audit --no-fund --no-update-notifier --loglevel=error azurite@3.37.0

# Optional: without this processor, the tests of chats with images skip. It needs no weights.
smolvlm: .tools/smolvlm/tokenizer.json

.tools/smolvlm/tokenizer.json: | .venv/installed-dev
	HF_HUB_DISABLE_TELEMETRY=1 $(BIN)/python -c 'from huggingface_hub import snapshot_download as get; \
		get("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns="*.json", local_dir="$(@D)")'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(PACKAGE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: $(PACKAGE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
