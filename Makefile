# Every target does its own set-up: Debian packages, a virtual environment, and the build.

PYTHON ?= python3
WERROR ?= OFF
BENCH ?=
WHEEL ?=

VENV := .venv
BIN := $(VENV)/bin
BUILD := build/default
DEMO := build/demo
DEMO_MODEL := distilbert/distilgpt2
PIP_INSTALL := scripts/install-python-packages $(VENV)
CONFIGURE := cmake --preset default --log-level=WARNING -DTIERCEL_WERROR=$(WERROR)
CPP_FILES = $(shell find $(wildcard src bindings tests benchmarks examples) -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

export PATH := $(CURDIR)/$(BIN):$(PATH)
# Containers often set this. uv compiles nothing, so every process would compile all it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test test-clusters wheel bench lint format clean
.PHONY: packages-build packages-test packages-bench packages-lint
.NOTPARALLEL:

build: $(VENV)/has-tiercel $(VENV)/has-build
	$(CONFIGURE) -DTIERCEL_TESTS=OFF
	cmake --build $(BUILD)

demo: build
	$(BIN)/python scripts/demo.py data $(DEMO)/python-reference.jsonl
	$(BIN)/tiercel train $(DEMO_MODEL) $(DEMO)/python-reference.jsonl \
	  --out $(DEMO)/tuned --overwrite --memory 768MiB --holdout 0.04 --eval-every 8 \
	  --steps 32 --batch-size 4 --seq-len 256 --lr 2e-4 --warmup 2
	@$(BIN)/python scripts/demo.py compare $(DEMO_MODEL) $(DEMO)/tuned

test: $(VENV)/has-tiercel $(VENV)/has-build $(VENV)/has-test packages-test
	$(CONFIGURE) -DTIERCEL_TESTS=ON
	cmake --build $(BUILD)
	scripts/install-minio || $(PIP_INSTALL) --group s3-fallback
	scripts/run-tests

# Needs root, and installs Slurm and two more MPIs. `make test` covers the default MPI.
test-clusters: build $(VENV)/has-test
	scripts/test-clusters

# WHEEL holds arguments of `pip wheel`: make wheel WHEEL=". -C cmake.define.TIERCEL_CUDA=OFF"
wheel: $(VENV)/has-wheel packages-build
	scripts/build-wheel $(WHEEL)

# Takes over an hour. BENCH holds names and options: make bench BENCH="speed --smoke"
bench: $(VENV)/has-tiercel $(VENV)/has-build $(VENV)/has-bench packages-bench
	$(CONFIGURE) -DTIERCEL_TESTS=OFF -DTIERCEL_BENCHMARKS=ON
	cmake --build $(BUILD)
	scripts/install-minio || $(PIP_INSTALL) --group s3-fallback
	$(BIN)/python -m benchmarks $(BENCH)

lint: $(VENV)/has-tiercel $(VENV)/has-build $(VENV)/has-lint packages-test packages-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	scripts/check-includes
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(CONFIGURE) -DTIERCEL_TESTS=ON
	scripts/tidy $(BUILD)

format: $(VENV)/has-lint packages-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@clang-format -i $(CPP_FILES)

clean:
	rm -rf build $(VENV) python/tiercel/*.so

packages-build packages-test packages-bench packages-lint: packages-%:
	@scripts/install-debian-packages $*

$(BIN)/uv: | packages-build
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip uv

# Links the environment to python/tiercel, where the build puts the module.
$(VENV)/has-tiercel: pyproject.toml | $(BIN)/uv
	$(PIP_INSTALL) --editable . --config-settings wheel.cmake=false
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(PIP_INSTALL) --group $*
	@touch $@
