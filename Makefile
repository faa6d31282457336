PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Sanitizers to build with, and arguments for CMake. Give each such build its own VENV.
SANITIZE ?=
CMAKE_ARGS ?= $(if $(SANITIZE),-DPLAIT_SANITIZE=$(SANITIZE) -DPLAIT_NATIVE_TESTS=ON)
# Further arguments for pip, and the tests to run.
PIP_FLAGS ?=
TESTS ?=
# The benchmarks' public data. Without it they use random text.
DATA ?= $(or $(PLAIT_DATA),$(wildcard ../shared/data))

INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS)
CORE_TESTS := $(wildcard $(addprefix tests/,engine gradients passes kernels narrow ops nn optim memory threads))
QUICK_TESTS := $(addprefix tests/,engine passes nn optim io threads/test_map.py released)
LOWEST_TESTS := $(addprefix tests/,cli tagger io pretrained released engine/test_exports.py \
	threads/test_map.py pserver/test_processes.py cluster/test_run.py cluster/test_distribute.py)

CORE := $(shell find core -name "*.cpp" -o -name "*.h")
CPP := $(CORE) $(wildcard tests/*/*.cpp tests/gpu/stand_in/*.cpp tests/gpu/stand_in/*.h benchmarks/*.cpp)

# The GPU's own tests, and those of the CPU's that are run again there.
GPU_TESTS := $(addprefix tests/,gpu ops kernels/test_accuracy.py kernels/test_extremes.py kernels/test_lines.py optim/test_rules.py gradients/test_gradients.py \
	gradients/test_wrt_views.py gradients/test_wrt_cells.py nn/test_lstm_steps.py gradients/test_overlapping_views.py engine/test_random_graphs.py threads/test_graphs.py threads/test_versions.py threads/test_training.py)
STAND_IN := $(abspath $(VENV))/stand-in

RACES := VENV=.venv-tsan SANITIZE=thread RUNTIME=tsan
MEMORY_ERRORS := VENV=.venv-asan SANITIZE=address,undefined RUNTIME=asan
on_python = VENV=.venv-$(1) PYTHON=$(abspath .venv-python$(1)/bin/python)

.PHONY: build demo test torch soak bench dist lint lint-workflows format clean sanitized
.PHONY: test-cluster test-install test-lowest test-races test-memory-errors test-free-threaded test-arm
.PHONY: test-pythons test-stand-in gpu-wheels prove-gpu other-builds build-arm

build: $(VENV)/.built

demo: build
	$(BIN)/plait demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto -m "not hosts" $(TESTS)

# Adds PyTorch, transformers and PEFT, without which the tests that compare with them skip.
torch: $(VENV)/.tools
	$(INSTALL) $(call requirements,["dependency-groups"]["torch"])

# Builds with the lowest versions that pyproject.toml allows, and runs what uses those packages.
test-lowest:
	mkdir -p build
	$(PYTHON) tools/lowest_versions.py > build/lowest.txt
	$(MAKE) test VENV=.venv-lowest PIP_FLAGS='--constraint build/lowest.txt' \
		TESTS='$(LOWEST_TESTS)'

# Hosts in network namespaces. It needs root, and the packages that .ci/run lists.
test-cluster: $(VENV)/.test dist
	PLAIT_WHEEL=$$(realpath dist/*.whl) $(BIN)/pytest -n auto -m hosts

# SOAK=--short is the form for CI.
soak: $(VENV)/.test
	$(BIN)/python tests/pserver/soak.py $(SOAK)
	$(BIN)/python tests/optim/interrupts.py 5000
	$(BIN)/python tests/threads/batcher_soak.py $(if $(SOAK),100000,1000000)

# The wheel is built from the source distribution, which shows that it needs no checkout.
dist: dist/.built

dist/.built: $(VENV)/.tools CMakeLists.txt README.md $(CORE) $(shell find src -name '*.py*' -not -name '*.pyc')
	rm -rf dist
	$(BIN)/python -m build --quiet
	touch $@

test-install: dist
	tests/install.sh $$(realpath dist/*.whl)

# It rewrites the tables and the chart of docs/performance.md.
bench: build .venv-peers/.installed
	$(BIN)/python benchmarks/speed/run.py --peers .venv-peers/bin/python $(if $(DATA),--data "$(DATA)")

.venv-peers/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet \
		$(foreach group,peers torch,$(call requirements,["dependency-groups"]["$(group)"]))
	touch $@

# The CUDA back end with no GPU: over a stand-in for NVIDIA's driver. It needs x86-64.
test-stand-in: export PLAIT_TEST_GPU = stand-in
test-stand-in: export PYTHONPATH = tests
test-stand-in: export LD_LIBRARY_PATH = $(STAND_IN)/driver:$(STAND_IN)/toolkit
test-stand-in: $(VENV)/.test $(VENV)/.cuda
	$(MAKE) -f tests/gpu/stand_in/Makefile OUT=$(STAND_IN) \
		CUDA_INCLUDE=$(abspath $(VENV))/lib/*/site-packages/nvidia/cu13/include
	$(BIN)/pytest -p gpu.on_card -n auto $(or $(TESTS),$(GPU_TESTS))

$(VENV)/.cuda: pyproject.toml | build
	$(INSTALL) $(call requirements,["project"]["optional-dependencies"]["cuda"]) \
		$(call requirements,["dependency-groups"]["cuda-headers"])
	touch $@

# A first run on a GPU, with no network, from the wheels that gpu-wheels has put in WHEELS.
# PROVE=--stand-in rehearses it with no card.
WHEELS ?= build/wheels
prove-gpu:
	$(PYTHON) tests/gpu/prove.py --wheels "$(WHEELS)" $(PROVE) $(or $(TESTS),$(GPU_TESTS))

gpu-wheels:
	$(PYTHON) tests/gpu/prove.py --wheels "$(WHEELS)" --download

# The next five each build the core again, in a folder of their own. This does only that.
other-builds: $(foreach version,314t 3.12 3.13,.venv-python$(version)/bin/python) \
		$(if $(filter x86_64,$(shell uname -m)),build-arm)
	$(MAKE) build $(RACES)
	$(MAKE) build $(MEMORY_ERRORS)
	$(MAKE) build $(call on_python,314t)
	$(MAKE) build $(call on_python,3.12)
	$(MAKE) build $(call on_python,3.13)

test-races:
	$(MAKE) sanitized $(RACES) TESTS='tests/threads -k "not hogwild"'

test-memory-errors:
	$(MAKE) sanitized $(MEMORY_ERRORS) TESTS='$(CORE_TESTS)'

test-free-threaded: .venv-python314t/bin/python
	$(MAKE) test $(call on_python,314t) \
		TESTS='$(CORE_TESTS) $(addprefix tests/,dynet io profiling pserver released)'

test-pythons: .venv-python3.12/bin/python .venv-python3.13/bin/python
	$(MAKE) test $(call on_python,3.12) TESTS='$(QUICK_TESTS)'
	$(MAKE) test $(call on_python,3.13) TESTS='$(QUICK_TESTS)'

# The NEON kernels, under emulation. It needs g++-aarch64-linux-gnu and qemu-user.
test-arm: build-arm
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/kernels_test
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/narrow_test

build-arm: $(VENV)/.tools
	$(BIN)/cmake -S . -B build/arm -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja \
		-DCMAKE_BUILD_TYPE=Release -DPLAIT_NATIVE_TESTS=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm --target kernels_test narrow_test

.venv-python314t/bin/python:
	micromamba create --yes --quiet --prefix $(abspath .venv-python314t) --channel conda-forge \
		python-freethreading=3.14

.venv-python3.%/bin/python:
	micromamba create --yes --quiet --prefix $(abspath .venv-python3.$*) --channel conda-forge python=3.$*

# Python itself is not instrumented, so the runtime is preloaded, and Python's own leaks ignored.
# A step holds a lock for each parameter, which is more than the deadlock detector can follow.
sanitized: $(VENV)/.test
	$(BIN)/ctest --test-dir $(VENV)/build --output-on-failure --no-tests=error
	LD_PRELOAD="$(foreach name,$(RUNTIME) stdc++,$(shell $(CXX) -print-file-name=lib$(name).so))" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		TSAN_OPTIONS="halt_on_error=1 detect_deadlocks=0 die_after_fork=0 atexit_sleep_ms=0 \
		suppressions='$(CURDIR)/tests/threads/tsan.supp'" \
		$(BIN)/pytest -n auto --capture=sys $(TESTS)

# mypy reads the optional packages, which come with the tests.
lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_layout.py
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

lint-workflows: .venv-actionlint/bin/actionlint
	$< .github/workflows/*.yml

.venv-actionlint/bin/actionlint:
	micromamba create --yes --quiet --prefix $(abspath .venv-actionlint) --channel conda-forge actionlint

format: $(VENV)/.lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf $(VENV) build dist

# The build tools stay in the environment, so that a rebuild compiles only what changed.
$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) build cmake ninja $(call requirements,["build-system"]["requires"])
	touch $@

$(VENV)/.built: $(VENV)/.tools CMakeLists.txt $(CORE)
	@echo "Compiling the core. The first time takes about a minute."
	PATH="$(abspath $(BIN)):$$PATH" CMAKE_ARGS="$(CMAKE_ARGS)" $(INSTALL) \
		--no-build-isolation --config-settings=build-dir=$(VENV)/build --editable .
	touch $@

# dynn asks for a DyNet that has no wheels, and runs on the dynet38 that the tests have.
$(VENV)/.test: pyproject.toml | build
	$(INSTALL) $(call requirements,["project"]["optional-dependencies"]["test"])
	$(INSTALL) --no-deps dynn==0.0.12
	touch $@

$(VENV)/.lint: pyproject.toml | build
	$(INSTALL) $(call requirements,["project"]["optional-dependencies"]["lint"])
	touch $@

requirements = $(shell $(PYTHON) -c 'import shlex, tomllib; \
	print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))$(1)))')
