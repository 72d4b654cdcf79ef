PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= python3.12
OLDEST_VENV ?= .venv-torch2.11
OUT ?= gpu-check
BENCH_OUT ?= bench-results
ROWS ?= $(BENCH_OUT)/latest/rows.jsonl
INSTALL_WORK ?= $(or $(TMPDIR),/tmp)/mmvto-fast-install-check
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PARALLEL := -n auto --maxprocesses 4 --dist loadgroup
# The install leaves byte code to the first import. Without it, each of the tests' processes would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-large test-oldest setup build lint bench publish docs static-report gpu-check adopt install-check

# The reference and the fused model side by side at 1024×512.
run: setup
	$(BIN)/mmvto-fast compare $(ARGS)

test: lint
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# Offsets past 2^31, twenty kills of a training run, and the like. They need 16 GB of memory.
test-large: setup
	$(BIN)/pytest --large -m large $(ARGS)

# What `gpu-check` must run on, since GPU images lag: Python 3.12, torch 2.11 and triton 3.6.
test-oldest: $(OLDEST_VENV)/.installed
	$(MAKE) build VENV=$(OLDEST_VENV)
	PYTHONPATH="$(CURDIR)" $(OLDEST_VENV)/bin/pytest $(PARALLEL) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p mmvto_fast

# The quick cases, or with ARGS=--full all of them. SUITES="norm blocks" runs those alone.
bench: setup
	$(BIN)/pytest $(or $(SUITES:%=benchmarks/test_%.py),benchmarks) -q --report="$(BENCH_OUT)" \
		--commit="$$(git describe --always --dirty 2>/dev/null)" $(ARGS)

# Merges the last run's rows, or those in ROWS, into benchmarks/results, and brings the manual up to date.
publish: setup
	$(BIN)/python -m benchmarks.merge $(ROWS) $(ARGS)
	$(BIN)/python -m benchmarks.pages

# Fills the manual's tables, figures and plots from benchmarks/results.
docs: setup
	$(BIN)/python -m benchmarks.pages

static-report: setup
	$(BIN)/python -m benchmarks.static $(ARGS)

# Uses $(PYTHON) as it is and installs nothing. STAGE=kernels runs another stage, and PARTS="build compare" those alone.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out "$(OUT)" $(STAGE:%=--stage %) $(ARGS) $(PARTS)

# Writes what the stages left in OUT into the repository: their rows, the kernels that passed, and the tuned table.
adopt: setup
	$(BIN)/python -m benchmarks.adopt "$(OUT)"
	$(BIN)/python -m benchmarks.pages

# A wheel, an sdist and a git URL, with and without nvcc. CASES="wheel-with-nvcc" runs that one alone.
install-check: setup
	$(BIN)/python -m benchmarks.install_check --work "$(INSTALL_WORK)" $(CASES)

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --editable ".[dev]"
	$(BIN)/pip install --no-compile --no-deps nvidia-cutlass==4.2.0.0  # the tests read its headers only
	touch $@

# The dependencies alone: the package does not install on this Python.
$(OLDEST_VENV)/.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(OLDEST_PYTHON) -m venv $(@D)
	$(PYTHON) -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; '\
	'print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' > $(@D)/requirements.txt
	$(@D)/bin/pip install --no-compile "torch==2.11.*" "triton==3.6.*" --requirement $(@D)/requirements.txt
	touch $@

# Recompiles only what changed in csrc/.
build:
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python setup.py --quiet build_ext --inplace
