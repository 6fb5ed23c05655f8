PYTHON ?= python3.15
VENV ?= .venv
BIN = $(VENV)/bin
# The editable install rebuilds on import, with the tools in the environment.
export PATH := $(abspath $(BIN)):$(PATH)

KERNEL_TESTS = tests/accuracy tests/covariance tests/diagnostics tests/window \
	$(patsubst %,tests/%.py,\
	engine/test_axis engine/test_groups engine/test_fast_paths engine/test_spans \
	api/test_fit_inference api/test_moments data/test_columns data/test_time)

# The kernels of the development install: native, or any of baseline, avx2 and avx512.
INSTRUCTION_SETS ?= native
BUILD_DIRECTORY = $(VENV)/build
comma = ,
MESON_OPTIONS = -Dinstruction_sets=$(subst $() ,$(comma),$(sort $(INSTRUCTION_SETS))) \
	-Dvectorization_report=true
# The next import compiles any kernel that this adds.
SELECT_KERNELS = $(BIN)/meson configure $(BUILD_DIRECTORY) $(MESON_OPTIONS) >/dev/null

.PHONY: install demo test lint docs bench dist-check test-clang test-spark test-small-stacks
.PHONY: check-vectorization sanitize cpus

install: $(VENV)/.with-files
	$(SELECT_KERNELS)

# PySpark has no wheel, and its build needs setuptools.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet meson-python cython ninja build setuptools
	touch $@

# Byte-compiling all of NumPy, SciPy and Polars takes longer than the demo's few imports do.
$(VENV)/.with-files: PIP_OPTIONS = --no-compile
$(VENV)/.with-%: pyproject.toml $(VENV)/.tools
	$(BIN)/pip install --quiet $(PIP_OPTIONS) --no-build-isolation --editable ".[$*]" \
		-Cbuild-dir=$(BUILD_DIRECTORY) $(addprefix -Csetup-args=,$(MESON_OPTIONS))
	touch $@

demo: $(VENV)/.with-files
	$(BIN)/slrfast fit examples/immunization.csv -x immunized -y mortality --predict 10
	$(BIN)/python examples/stream.py

test: $(VENV)/.with-test
	$(SELECT_KERNELS)
	$(BIN)/pytest

# On a local Spark, which needs Java 17 or later.
test-spark: $(VENV)/.with-test $(VENV)/.with-spark
	$(BIN)/pytest tests/adapters/spark_integration.py

# The tests of the kernel, each on a thread with musl's stack of 128 KB. The dense oracles'
# BLAS needs more than that when it runs in parallel.
test-small-stacks: $(VENV)/.with-test
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=. $(BIN)/pytest -p tests.support.small_stacks $(KERNEL_TESTS)

# -S keeps the editable install's loader from hiding the source folder from lint-imports.
lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(shell find src -name '*.p??')
	$(BIN)/mypy
	PYTHONPATH=$(wildcard $(VENV)/lib/*/site-packages) $(BIN)/python -S $(BIN)/lint-imports --no-cache
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml \
		slrfast._kernel slrfast._arrow slrfast._factorize

# This reads GCC's report from the development build.
check-vectorization: $(VENV)/.with-lint
	$(SELECT_KERNELS)
	$(BIN)/ninja -C $(BUILD_DIRECTORY) --quiet
	$(BIN)/python .ci/check_vectorization.py $(BUILD_DIRECTORY)

# The site goes to build/site. Any warning fails it.
docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build

# `make bench single many` runs those parts alone.
ifeq (bench,$(firstword $(MAKECMDGOALS)))
PARTS := $(wordlist 2,$(words $(MAKECMDGOALS)),$(MAKECMDGOALS))
$(eval $(PARTS):;@:)
endif

bench: INSTRUCTION_SETS += $(if $(filter x86_64,$(shell uname -m)),avx2)
bench: $(VENV)/.with-bench
	$(SELECT_KERNELS)
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m bench $(PARTS)

dist-check: $(VENV)/.tools
	.ci/dist-check

# These test a regular install in a temporary environment.
test-clang:
	CC=clang .ci/test-install $(PYTHON) regular

sanitize:
	.ci/test-install $(PYTHON) sanitized

cpus: INSTRUCTION_SETS = baseline avx2 avx512
cpus: $(VENV)/.with-test
	$(SELECT_KERNELS)
	.ci/cpus
