# Every target but the GPU's sets up what it needs in .venv, and rebuilds when csrc/ changes.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := setup.py CMakeLists.txt $(shell find csrc)

.PHONY: test test-slow demo lint bench gpu-check gpu-bench gpu-check-rehearsal instructions clean

# Each worker gets one core's worth of threads; tests of threading ask for more themselves.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup

test: $(VENV)/.built
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.built
	$(PYTEST) -m slow $(ARGS)

demo: $(VENV)/.built
	$(BIN)/python examples/digit_sums.py $(ARGS)

# Torch reads the setting once, so each takes a process. Status 5 says that ARGS left no case.
bench: $(VENV)/.built
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m pytest benchmarks $(ARGS)
	THP_MEM_ALLOC_ENABLE=0 $(BIN)/python -m pytest benchmarks -m paged $(ARGS) || [ $$? = 5 ]

instructions: $(VENV)/.built
	TRITON_INTERPRET=0 $(BIN)/python -m benchmarks.instructions

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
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
	rm -rf $(VENV) build dist fastfuzzy.egg-info fastfuzzy/*.so

# Torch goes in first, or the package's range would fetch the newest one.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.built: $(VENV)/.torch pyproject.toml $(NATIVE_SOURCES)
	@echo "Installing fastfuzzy and compiling its kernels, which takes a few minutes."
	FASTFUZZY_STRICT_BUILD=1 $(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
