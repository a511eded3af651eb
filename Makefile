# A thin front for CMake. docs/development.md lists the targets and variables.
BUILD ?= build
CONDA ?= $(or $(MAMBA_EXE),$(shell command -v micromamba || command -v mamba || command -v conda),$(CONDA_EXE))
# Conda's packages break under a path with a space, so such a checkout keeps its environments in the user's cache.
ENVS := $(if $(word 2,$(CURDIR)),$(HOME)/.cache/onnxshard/$(firstword $(shell pwd | cksum)),$(CURDIR))
CACHE ?= $(BUILD)/cache

# ENV, LINT_ENV, MLIR_ENV and PEERS may name environments that exist. Those are used as they are, and never changed.
ifeq ($(wildcard $(ENV)/conda-meta),)
override ENV := $(ENVS)/.env
ENV_READY := $(ENV)/.ready
endif
ifndef LINT_ENV
LINT_ENV := $(ENVS)/.env-lint
LINT_READY := $(LINT_ENV)/.ready
endif
ifndef MLIR_ENV
MLIR_ENV := $(ENVS)/.env-mlir
MLIR_READY := $(MLIR_ENV)/.ready
endif
ifndef PEERS
PEERS := $(ENVS)/.env-peers
PEERS_READY := $(PEERS)/.ready
endif

# The GPU targets build nothing. They use the caller's Python, and the build or install prefix ONNXSHARD_BUILD.
GPU_PYTHON := $(shell command -v python3)
GPU_ENVIRONMENT := PATH="$(PATH)" ONNXSHARD_BUILD="$(or $(ONNXSHARD_BUILD),$(BUILD))" PYTHONUNBUFFERED=1 \
	ONNXSHARD_TEST_PROVIDER="$(or $(ONNXSHARD_TEST_PROVIDER),CUDA)" \
	PYTHONPATH="$(CURDIR)/python:$(CURDIR)/tests:$(CURDIR)/models$(if $(PYTHONPATH),:$(PYTHONPATH))"

export ORT_DISABLE_TELEMETRY := 1
export PATH := $(ENV)/bin:$(PATH)
export PYTHONPATH := $(CURDIR)/python:$(CURDIR)/tests:$(CURDIR)/tests/real:$(CURDIR)/models
export ONNXSHARD_BUILD := $(BUILD)
export ONNXSHARD_CACHE := $(CACHE)
CMAKE := $(ENV)/bin/cmake
PYTHON := $(ENV)/bin/python
PYTEST := $(PYTHON) -m pytest

.PHONY: all
all: $(BUILD)/build.ninja
	$(CMAKE) --build $(BUILD)

$(BUILD)/build.ninja: | $(ENV_READY)
	$(CMAKE) -S . -B $(BUILD) -G Ninja -DCMAKE_PREFIX_PATH=$(ENV) $(CMAKE_FLAGS)

define create_environment
	@test -n "$(CONDA)" || { echo "make: install micromamba, mamba or conda first" >&2; exit 1; }
	rm -rf $(@D)
	"$(CONDA)" env create --quiet --yes --prefix $(@D) --file $<
	touch $@
endef

$(ENVS)/.env/.ready: environment.yml
	$(create_environment)

$(ENVS)/.env-lint/.ready: .ci/lint.yml
	$(create_environment)

$(ENVS)/.env-mlir/.ready: tools/mlir/environment.yml
	$(create_environment)

$(ENVS)/.env-peers/.ready: bench/requirements.txt | $(ENV_READY)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

# Adds the MLIR plugin and file format to this build folder, for later builds and installs too.
.PHONY: mlir
mlir: $(BUILD)/build.ninja $(MLIR_READY)
	$(CMAKE) -S . -B $(BUILD) -DONNXSHARD_MLIR=$(MLIR_ENV)
	$(CMAKE) --build $(BUILD)

# With MODELS, also every model in that folder.
.PHONY: test-mlir
test-mlir: mlir
	PATH="$(MLIR_ENV)/bin:$$PATH" ONNXSHARD_TEST_MLIR=1 ONNXSHARD_MODELS="$(MODELS)" $(PYTEST) --numprocesses 2 \
		tests/check_mlir.py "tests/test_docs.py::test_commands_run[mlir.md]" $(ARGS)

# Adds libonnxshard_cuda.so to this build directory, for later builds and installs too. It needs nvcc.
.PHONY: cuda
cuda: $(BUILD)/build.ninja
	$(CMAKE) -S . -B $(BUILD) -DONNXSHARD_CUDA=ON
	$(CMAKE) --build $(BUILD)

# GPU_PYTHON needs numpy, onnx, onnxruntime-gpu and pytest, and for several WORKERS pytest-xdist. With MODELS, also every
# model in that directory.
WORKERS ?= 6
HAS_XDIST = $(shell $(GPU_ENVIRONMENT) "$(GPU_PYTHON)" -c "import xdist; print(1)" 2>/dev/null)
.PHONY: test-gpu bench-gpu
test-gpu:
	@$(GPU_ENVIRONMENT) ONNXSHARD_MODELS="$(MODELS)" "$(GPU_PYTHON)" -m pytest \
		$(if $(HAS_XDIST),--numprocesses $(WORKERS) --dist worksteal) $(or $(FILES),tests/gpu) $(ARGS)
bench-gpu:
	@$(GPU_ENVIRONMENT) "$(GPU_PYTHON)" bench/gpu.py $(ARGS)

PREFIX ?= /usr/local
.PHONY: install
install: $(if $(shell command -v nvcc),cuda,all)
	$(CMAKE) --install $(BUILD) --prefix "$(PREFIX)"

.PHONY: demo
demo: all
	$(PYTHON) models/write_models.py $(BUILD)/models gpt
	$(BUILD)/bin/onnxshard partition $(BUILD)/models/gpt.onnx -o $(BUILD)/demo -n 2 --strategy tensor
	$(BUILD)/bin/onnxshard verify $(BUILD)/models/gpt.onnx $(BUILD)/demo

.PHONY: test
test: all
	$(CMAKE) --build $(BUILD) --target unit-tests
	$(ENV)/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel 2
	$(PYTEST) --numprocesses 2 --dist worksteal $(ARGS)

.PHONY: test-sanitized
test-sanitized:
	$(MAKE) test BUILD=$(BUILD)/sanitized CMAKE_FLAGS="$(CMAKE_FLAGS) -DONNXSHARD_SANITIZE=address,undefined"

# Ranks on two hosts, for which it makes network namespaces and so needs root, and messages over 2 GiB.
.PHONY: test-cluster
test-cluster: all
	$(PYTEST) tests/check_cluster.py

# The threads transport, and jobs on several threads, under ThreadSanitizer.
.PHONY: test-threads
test-threads: $(ENV_READY)
	$(MAKE) $(BUILD)/thread/build.ninja BUILD=$(BUILD)/thread CMAKE_FLAGS=-DONNXSHARD_SANITIZE=thread
	$(CMAKE) --build $(BUILD)/thread --target test_threads test_api
	$(BUILD)/thread/tests/test_threads
	$(BUILD)/thread/tests/test_api

# All of ONNX's node tests, on 2 and 3 ranks.
.PHONY: test-nodes
test-nodes: all
	$(PYTHON) tests/node_tests.py $(ARGS)

# 100,000 partitions of random graphs.
.PHONY: test-random
test-random: all
	$(CMAKE) --build $(BUILD) --target random-graphs-driver
	$(PYTHON) -m random_graphs $(ARGS)

# libFuzzer on every reader, and after `make mlir` on that one too. It needs clang and its runtime libraries.
FUZZ_FLAGS := -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ \
	-DCMAKE_C_FLAGS=-D__SANITIZE_ADDRESS__ -DONNXSHARD_SANITIZE=address,undefined,fuzzer-no-link
HAS_MLIR = $(wildcard $(BUILD)/lib/libonnxshard_mlir.so)
.PHONY: fuzz
fuzz: all
	$(CMAKE) -S . -B $(BUILD)/fuzz -G Ninja -DCMAKE_PREFIX_PATH=$(ENV) $(FUZZ_FLAGS) \
		-DONNXSHARD_MLIR=$(if $(HAS_MLIR),$(MLIR_ENV))
	$(CMAKE) --build $(BUILD)/fuzz --target fuzz-readers $(if $(HAS_MLIR),onnxshard_mlir)
	$(PYTHON) -m fuzz $(ARGS)

# The gradient of every strategy of every operator, and 20 plans of each family on a mesh.
.PHONY: test-gradients
test-gradients: all
	ONNXSHARD_SEEDS=20 $(PYTEST) tests/test_gradients.py $(ARGS)

# Every model in the folder MODELS, with every strategy on several meshes.
.PHONY: test-models
test-models: all
	ONNXSHARD_MODELS="$(MODELS)" $(PYTEST) tests/check_models.py $(ARGS)

# The page of `plan --html` in Chromium. It needs Debian's chromium and chromium-driver.
.PHONY: test-browser
test-browser: all
	$(PYTHON) -m venv --system-site-packages $(BUILD)/browser
	$(BUILD)/browser/bin/python -m pip install --quiet selenium
	$(BUILD)/browser/bin/python -m pytest tests/check_browser.py $(ARGS)

.PHONY: wheel
wheel: $(ENV_READY)
	$(PYTHON) -m pip wheel --no-deps --wheel-dir $(BUILD)/wheel .

# A wheel in a clean virtual environment, and `pip install git+file://...` in a new copy of the project's.
.PHONY: test-package
test-package: $(ENV_READY)
	CONDA="$(CONDA)" $(PYTEST) tests/check_package.py $(ARGS)

# Many more random window operators than `make test` draws.
.PHONY: test-windows
test-windows: all
	ONNXSHARD_WINDOW_ROUNDS=$(or $(ROUNDS),10) $(PYTEST) --numprocesses 2 tests/test_windows.py $(ARGS)

.PHONY: update-golden
update-golden: all
	$(CMAKE) --build $(BUILD) --target test_operator_page
	ONNXSHARD_UPDATE_GOLDEN=1 $(BUILD)/tests/test_operator_page
	ONNXSHARD_UPDATE_GOLDEN=1 $(PYTEST) tests/test_golden.py

# Pretrained models, which are downloaded and exported into CACHE.
.PHONY: real
real: all $(PEERS_READY)
	$(PEERS)/bin/python -m pytest $(or $(ARGS),tests/real)

BENCH_MODULES := $(patsubst %,bench/%.py,decoders isolated_rank llama measure)
BENCHMARKS := $(patsubst bench/%.py,bench-%,$(filter-out $(BENCH_MODULES) bench/gpu.py,$(wildcard bench/*.py)))
.PHONY: bench $(BENCHMARKS)
bench:
	$(MAKE) --jobs=1 $(BENCHMARKS)
$(BENCHMARKS): bench-%: all $(PEERS_READY)
	$(PEERS)/bin/python bench/$*.py $(ARGS)

# Both take FILES, by default all.
.PHONY: lint format
lint: all $(LINT_READY)
	PYTHON=$(PYTHON) TOOLS=$(LINT_ENV)/bin .ci/lint check $(FILES)
format: $(LINT_READY)
	TOOLS=$(LINT_ENV)/bin .ci/lint format $(FILES)
