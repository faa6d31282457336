PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Arguments for CMake, such as -DPLAIT_SANITIZE=thread. Give each such build its own VENV.
CMAKE_ARGS ?=

CORE := $(wildcard core/*/*.cpp core/*/*.h)
CPP := $(CORE) $(wildcard tests/*/*.cpp benchmarks/*.cpp)

.PHONY: build demo test lint format clean

build: $(VENV)/.built

demo: build
	$(BIN)/plait demo

test: $(VENV)/.test
	$(BIN)/pytest -n auto

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf $(VENV)

# The build tools stay in the environment, so that a rebuild compiles only what changed.
$(VENV)/.tools: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet cmake ninja $(call requirements,["build-system"]["requires"])
	touch $@

$(VENV)/.built: $(VENV)/.tools CMakeLists.txt $(CORE)
	@echo "Compiling the core. The first time takes about a minute."
	PATH="$(abspath $(BIN)):$$PATH" CMAKE_ARGS="$(CMAKE_ARGS)" $(BIN)/pip install --quiet \
		--no-build-isolation --config-settings=build-dir=$(VENV)/build --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | build
	$(BIN)/pip install --quiet $(call requirements,["project"]["optional-dependencies"]["$*"])
	touch $@

requirements = $(shell $(PYTHON) -c 'import shlex, tomllib; \
	print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))$(1)))')
