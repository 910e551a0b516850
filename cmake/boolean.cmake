# treeattn._boolean: the discrete search for Boolean functions. It needs no torch.
pybind11_add_module(_boolean NO_EXTRAS
  csrc/boolean/chain.cpp csrc/boolean/module.cpp csrc/boolean/rows.cpp csrc/boolean/search.cpp)
install(TARGETS _boolean LIBRARY DESTINATION treeattn)
