# treeattn._polish: coordinate descent on hard trees. It needs no torch.
include(cmake/isa.cmake)

pybind11_add_module(_polish NO_EXTRAS csrc/polish/module.cpp)
target_include_directories(_polish PRIVATE csrc csrc/include)

# The baseline is linked first, as in ops.cmake. A CPU with AVX-512 runs the AVX2 build.
foreach(isa baseline avx2)
  if(isa IN_LIST TREEATTN_ISAS)
    set(sweep treeattn_sweep_${isa})
    add_library(${sweep} STATIC csrc/polish/sweep.cpp)
    target_include_directories(${sweep} PRIVATE csrc)
    target_compile_definitions(${sweep} PRIVATE TREEATTN_ISA=${isa} TREEATTN_REAL=float)
    target_compile_options(${sweep} PRIVATE ${TREEATTN_FLAGS_${isa}} -fno-math-errno)
    target_link_libraries(_polish PRIVATE ${sweep})
  endif()
endforeach()
install(TARGETS _polish LIBRARY DESTINATION treeattn)
