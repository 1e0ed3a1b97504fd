# Every target that needs the virtual environment creates it first. ARGS goes to the program:
#
#   make serve ARGS="--workers 0:2"
#   make test ARGS="tests/ops -x"

VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CLIENTS := .venv-clients
NODE_CLIENTS := tests/clients/node_modules

# The tests start hundreds of processes, each of which would otherwise compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

IS_RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11 python; do \
	$$python -c '$(IS_RECENT)' 2>/dev/null && echo $$python && break; done)

.PHONY: bench gpu-check install serve test test-slow test-engines test-clients lint format docs pins

install: $(INSTALLED)

serve: $(INSTALLED)
	exec $(BIN)/tokenmill serve $(ARGS)

# A file's tests share fleets, so they stay in one process. ARGS="-n 0" runs all in one.
test: $(INSTALLED)
	$(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder --without-slow $(ARGS)

# The long tests, which `make test` leaves out.
test-slow: $(INSTALLED)
	$(BIN)/pytest -n auto --dist worksteal -m slow $(ARGS)

# On real engines, which must be on PATH. ARGS="-k llama" leaves vLLM out.
test-engines: $(INSTALLED)
	$(BIN)/pytest tests/engines $(ARGS)

# Client libraries pin versions of their own, so they have an environment of their own.
test-clients: $(INSTALLED) $(CLIENTS)/.installed $(NODE_CLIENTS)/.installed
	FLEET_PYTHON=$(BIN)/python $(CLIENTS)/bin/pytest -c tests/clients/pytest.ini \
	  $(or $(ARGS),tests/clients)

# PEER, PEER_INT8 and PEER_LARGE list other servers to measure in turns with this one: NAME=URL,...
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(PEER:%=--peer=%) $(PEER_INT8:%=--peer-int8=%) \
		$(PEER_LARGE:%=--peer-large=%) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A GPU host may have no network, so this uses the host's own Python and the source tree.
GPU_PYTHON ?= python3
FROM_SOURCE = PYTHONPATH=.:shared:worker$${PYTHONPATH:+:$$PYTHONPATH} HF_HUB_OFFLINE=1 \
	TRITON_INTERPRET=0 $(GPU_PYTHON)

gpu-check:
	@$(FROM_SOURCE) -m benchmarks.gpu.ready
	@$(FROM_SOURCE) -m pytest -q --confcutdir=tests/worker/gpu tests/worker/gpu/on_device $(ARGS); \
	  tests=$$?; $(FROM_SOURCE) -m benchmarks.gpu && exit $$tests

# Rewrites the tables of docs/configuration.md from the settings classes.
docs: $(INSTALLED)
	$(BIN)/python -m tools.flag_tables

# Records the installed versions. A local suffix such as +cpu names a build that few indexes have.
pins:
	$(BIN)/pip freeze --exclude-editable > $(VENV)/frozen.txt
	{ echo '# The versions that the tests pass with. Written by `make pins`.'; \
	  sed -e 's/+.*//' -e '/^triton==/s/$$/; sys_platform == "linux"/' $(VENV)/frozen.txt; \
	} > constraints.txt

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or later is needed; name one with PYTHON=)) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]" --constraint constraints.txt
	touch $@

$(CLIENTS)/.installed: tests/clients/requirements.txt | $(BIN)/pip
	$(BIN)/python -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --requirement $<
	touch $@

$(NODE_CLIENTS)/.installed: tests/clients/package.json
	npm install --prefix tests/clients --no-package-lock --ignore-scripts --no-audit --no-fund
	touch $@
