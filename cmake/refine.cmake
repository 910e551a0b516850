# treeattn._refine: the discrete steps on hard trees. It needs no torch.
pybind11_add_module(_refine NO_EXTRAS
  csrc/bindings/refine_module.cpp
  csrc/refine/boolean/chain.cpp
  csrc/refine/boolean/convert.cpp
  csrc/refine/boolean/rows.cpp
  csrc/refine/boolean/search.cpp)
target_include_directories(_refine PRIVATE csrc csrc/include)
# Its vectors hold at most eight numbers.
treeattn_add_for_each_isa(_refine treeattn_sweep csrc/refine/polish/sweep.cpp
  -DTREEATTN_REAL=float -fno-math-errno -DTREEATTN_NARROW_VECTORS)
install(TARGETS _refine LIBRARY DESTINATION treeattn)
