# `make test` and `make demo` need Python, make and a C++ compiler, and set up the rest in .venv.
PYTHON ?= python3
# The release that CI tests. Any from 2.11 on works: make test TORCH=torch==2.15.0
TORCH ?= torch==2.16.0
RESULTS ?= benchmarks/results

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Folders count too, so that removing a file installs again.
SOURCES := CMakeLists.txt $(shell find cmake csrc python -name __pycache__ -prune -o ! -name '*.so' -print)
NATIVE = $(shell git ls-files '*.c' '*.cpp' '*.h' '*.cu' '*.cuh')
PREPARED := .venv/prepared-$(firstword $(shell echo '$(TORCH)' | cksum))

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifeq ($(DATA),)
$(error name the data's folder: make bench DATA=folder. See docs/benchmarks.md)
endif
endif

.PHONY: test demo lint bench gpu-check clean

# One test file to a process, and one thread to each, so that the processes do not fight for cores.
test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

demo: .venv/installed
	.venv/bin/python examples/demo.py

lint: .venv/installed
	.venv/bin/pip install --quiet ruff==0.17.9 mypy==2.5.0 clang-format==23.1.8
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	@.venv/bin/clang-format --dry-run --Werror $(NATIVE)

bench: .venv/installed
	.venv/bin/pip install --quiet --no-build-isolation '.[bench]'
	.venv/bin/python benchmarks/accuracy.py "$(DATA)" --out "$(RESULTS)"
	.venv/bin/python benchmarks/prediction.py "$(DATA)" --out "$(RESULTS)/prediction.json"
	.venv/bin/python benchmarks/network_prediction.py --out "$(RESULTS)/network_prediction.json"
	.venv/bin/python benchmarks/embedded.py "$(DATA)" --out "$(RESULTS)/embedded.json"
	.venv/bin/python benchmarks/budgets.py "$(DATA)" --out "$(RESULTS)/budgets.json"
	.venv/bin/python benchmarks/against_mlp.py "$(DATA)" --out "$(RESULTS)/against_mlp.json"
	.venv/bin/python benchmarks/costs.py "$(DATA)" --out "$(RESULTS)/costs.json"
	.venv/bin/python benchmarks/sensing.py "$(DATA)" --out "$(RESULTS)/sensing.json"
	.venv/bin/python benchmarks/layer.py --out "$(RESULTS)/layer.json"
	.venv/bin/python benchmarks/networks.py --data "$(DATA)" --out "$(RESULTS)/networks.json"
	.venv/bin/python benchmarks/boolean.py "$(DATA)" --out "$(RESULTS)"
	.venv/bin/python benchmarks/command_line.py --out "$(RESULTS)/command_line.json"
	.venv/bin/python benchmarks/figures.py --results "$(RESULTS)"

# This one uses the torch that $(PYTHON) has, and needs no network. See docs/cuda.md.
gpu-check:
	PYTHON='$(PYTHON)' tests/gpu-check.sh

clean:
	rm -rf .venv build

# pip builds a wheel and installs it, so the tests see what a user gets. The build needs torch's
# headers. Without isolation it uses this torch, fetches no other, and compiles only what changed.
.venv/installed: $(PREPARED) pyproject.toml $(SOURCES)
	.venv/bin/pip install --no-build-isolation '.[test]'
	touch $@

$(PREPARED):
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	rm -f .venv/prepared-*
	.venv/bin/pip install '$(TORCH)' scikit-build-core pybind11 cmake ninja
	touch $@
