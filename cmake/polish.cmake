# treeattn._polish: coordinate descent on hard trees. It needs no torch.
pybind11_add_module(_polish NO_EXTRAS csrc/polish/module.cpp csrc/polish/polish.cpp)
target_include_directories(_polish PRIVATE csrc)
target_compile_options(_polish PRIVATE -fopenmp-simd)
install(TARGETS _polish LIBRARY DESTINATION treeattn)
