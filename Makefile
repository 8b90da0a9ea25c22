# Every target but the GPU's sets up what it needs in .venv, and rebuilds when csrc/ changes.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL_QUICKLY := $(BIN)/python -m pip install --quiet --no-compile
NATIVE_SOURCES := setup.py CMakeLists.txt $(shell find csrc)

.PHONY: test test-minute test-slow test-torch demo lint bench bench-usual-pages instructions clean
.PHONY: gpu-check gpu-bench gpu-check-rehearsal

# Each worker gets one core's worth of threads; tests of threading ask for more themselves.
# A test that hangs ends its worker, which prints where each thread stood.
ON_ALL_CORES := -m pytest -p no:benchmark -n auto --maxprocesses 8 --dist loadgroup \
  -o faulthandler_timeout=1200 -o faulthandler_exit_on_timeout=true
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python $(ON_ALL_CORES)

# The oldest that pyproject.toml declares, unless another is given.
TORCH ?= $(shell sed -n 's/.*"torch>=\([0-9.]*\).*/\1/p' pyproject.toml)
OTHER_VENV := $(VENV)-torch-$(TORCH)
TESTS_OF_MODES := tests/gpu/test_on_the_pretend_gpu.py tests/sparse/test_modes.py \
  tests/sparse/test_clauses.py tests/sparse/test_indices.py tests/theories/test_modes.py \
  tests/theories/test_predicate_modes.py tests/sparse/test_values.py \
  $(addprefix tests/ltn_adapter/test_,merging.py putting_off.py sparing.py) \
  $(addprefix tests/runtime/test_,compile.py modes.py no_grid.py operator.py cuda_graphs.py) \
  tests/runtime/test_modes_of_probabilities.py

test: $(VENV)/.built
	$(PYTEST) -m "not slow" $(ARGS)

# For use while editing: one back end, and nothing that compiles.
test-minute: $(VENV)/.built
	$(PYTEST) -m "not slow" --backends=cpu -k "not (compil or graph or modes)" \
	  $(addprefix tests/,text theories formulas operators ir sparse promises) $(ARGS)

test-slow: $(VENV)/.built
	$(PYTEST) -m slow $(ARGS)

# The compiled modules do not link torch, so one build serves every version.
test-torch: $(VENV)/.built $(OTHER_VENV)/.ready
	OMP_NUM_THREADS=1 $(OTHER_VENV)/bin/python $(ON_ALL_CORES) --backends=reference,cpu \
	  $(TESTS_OF_MODES) $(ARGS)

demo: $(VENV)/.runs
	$(BIN)/python examples/digit_sums.py $(ARGS)

# Torch reads its setting for huge pages once, so each takes a process.
BENCH := $(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,rounds

bench: $(VENV)/.built
	THP_MEM_ALLOC_ENABLE=1 $(BENCH) $(ARGS)

bench-usual-pages: $(VENV)/.built
	THP_MEM_ALLOC_ENABLE=0 $(BENCH) -m paged $(ARGS)

instructions: $(VENV)/.built
	TRITON_INTERPRET=0 $(BIN)/python -m benchmarks.instructions

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

# These install nothing: they use $(PYTHON) and the packages that it has.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

gpu-bench:
	$(PYTHON) benchmarks/gpu_check.py --benchmarks $(ARGS)

gpu-check-rehearsal:
	$(PYTHON) benchmarks/gpu_check.py --rehearse $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-torch-* build dist fastfuzzy.egg-info fastfuzzy/*.so

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# Torch goes in first, or the package's range would fetch the newest one. The demo imports little of
# it, so byte-compiling it all, which takes longer than the rest of its install, waits for the tests.
$(VENV)/.torch: $(VENV)/pyvenv.cfg
	$(INSTALL_QUICKLY) torch==2.13.0 'setuptools>=77'
	touch $@

# These share no package with the above, so another core can install them meanwhile.
$(VENV)/.beside-torch: $(VENV)/pyvenv.cfg
	$(INSTALL_QUICKLY) cmake ninja pybind11 lark psutil scikit-learn
	touch $@

# Just what the demo needs, for this machine's processor and cards.
$(VENV)/.runs: pyproject.toml $(NATIVE_SOURCES)
	@echo "Installing fastfuzzy and compiling its kernels for this machine, in about two minutes."
	$(MAKE) --no-print-directory -j2 $(VENV)/.torch $(VENV)/.beside-torch
	FASTFUZZY_STRICT_BUILD=1 $(BIN)/python benchmarks/this_machine.py \
	  $(INSTALL_QUICKLY) --no-build-isolation --editable .
	touch $@

$(VENV)/.built: $(VENV)/.torch pyproject.toml $(NATIVE_SOURCES)
	@echo "Installing fastfuzzy and compiling all its kernels, which takes a few minutes."
	FASTFUZZY_STRICT_BUILD=1 $(BIN)/python -m pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j0 $(VENV)/lib || true  # a few files are for later Pythons
	touch $@ $(VENV)/.runs

$(OTHER_VENV)/.ready:
	$(PYTHON) -m venv $(OTHER_VENV)
	$(OTHER_VENV)/bin/python -m pip install --quiet 'torch==$(TORCH)' lark psutil numpy LTNtorch==1.0.2 \
	  'triton; sys_platform == "linux"' pytest pytest-xdist
	touch $@
