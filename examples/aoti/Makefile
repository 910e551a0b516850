# `make run` packages a network that contains a hardened model, and serves it from C++.
HERE := $(dir $(lastword $(MAKEFILE_LIST)))
PYTHON ?= python
TORCH := $(shell $(PYTHON) -c "import torch; print(torch.__path__[0])")

.PHONY: run
run: serve digits.pt2
	./serve "$$($(PYTHON) -c 'import treeattn.ops; print(treeattn.ops.library_path())')"

digits.pt2: $(HERE)package.py
	$(PYTHON) $<

serve: $(HERE)serve.cpp
	$(CXX) -std=c++20 -Wall -Wextra -isystem $(TORCH)/include $< -o $@ \
	  -L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -Wl,--no-as-needed -ltorch -ltorch_cpu -lc10 -ldl
