# treeattn._refine: the learners that work on hard trees and on ramps. It needs no torch.
pybind11_add_module(_refine NO_EXTRAS
  csrc/bindings/refine_module.cpp
  csrc/refine/boolean/chain.cpp
  csrc/refine/boolean/convert.cpp
  csrc/refine/boolean/rows.cpp
  csrc/refine/boolean/search.cpp)
target_include_directories(_refine PRIVATE csrc csrc/include)
set(narrow csrc/refine/polish/sweep.cpp csrc/refine/fit/greedy.cpp)  # at most eight numbers a vector
set_source_files_properties(${narrow} PROPERTIES COMPILE_DEFINITIONS TREEATTN_NARROW_VECTORS)
treeattn_add_for_each_isa(_refine treeattn_learners "${narrow};csrc/refine/fit/ramps.cpp"
  -DTREEATTN_REAL=float -fno-math-errno)
install(TARGETS _refine LIBRARY DESTINATION treeattn)
