# `make test` and `make demo` need Python, make and a C++ compiler, and set up the rest in .venv.
PYTHON ?= python3
# What pip is asked for. Any release from 2.11 on works: make test TORCH='torch==2.11.0'
TORCH ?= torch==2.13.0

export PATH := $(CURDIR)/.venv/bin:$(PATH)
SOURCES := CMakeLists.txt $(shell find cmake csrc python -type f ! -name '*.pyc' ! -name '*.so')
NATIVE = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh')

.PHONY: test demo lint gpu-check clean

# One test file to a process, and one thread to each, so that the processes do not fight for cores.
test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

demo: .venv/installed
	.venv/bin/python examples/demo.py

lint: .venv/installed
	.venv/bin/pip install --quiet ruff==0.17.8 mypy==2.5.0 clang-format==23.1.8
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE)

# This one uses the torch that $(PYTHON) has, and needs no network. See docs/cuda.md.
gpu-check:
	PYTHON='$(PYTHON)' tests/gpu-check.sh

clean:
	rm -rf .venv build

# The build needs torch's headers. Without isolation it uses this torch, and fetches no other.
.venv/installed: .venv/prepared pyproject.toml $(SOURCES)
	.venv/bin/pip install --no-build-isolation '.[test]'
	touch $@

.venv/prepared:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install '$(TORCH)' scikit-build-core pybind11 cmake ninja
	touch $@
