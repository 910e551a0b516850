# The CUDA kernels, linked into the operator library with a static CUDA runtime, so that the library
# loads where there is no driver and against a torch built for the CPU.
# TREEATTN_CUDA is ON or OFF. By default the kernels are built where nvcc is new enough.
find_program(nvcc nvcc NO_CACHE)
if(CMAKE_CUDA_COMPILER)
  set(nvcc ${CMAKE_CUDA_COMPILER})
elseif(DEFINED ENV{CUDACXX})
  set(nvcc $ENV{CUDACXX})
endif()
if(DEFINED TREEATTN_CUDA AND NOT TREEATTN_CUDA OR NOT DEFINED TREEATTN_CUDA AND NOT nvcc)
  return()
endif()
execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE about ERROR_QUIET)
if(NOT about MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  if(TREEATTN_CUDA)
    message(FATAL_ERROR "The CUDA kernels need nvcc 12 or newer, which ${nvcc} is not.")
  endif()
  message(WARNING "Building without the CUDA kernels: ${nvcc} is not nvcc 12 or newer.")
  return()
endif()

# Code for sm_80 also runs on sm_86 to sm_89, and later devices compile the PTX of sm_90.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

function(add_cuda_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE csrc csrc/include)
  target_compile_options(${name} PRIVATE -Xfatbin=-compress-all -Xcompiler=-Wall,-Wextra)
  target_link_libraries(treeattn_ops PRIVATE ${name})
endfunction()

add_cuda_objects(treeattn_cuda csrc/kernels/cuda/device.cu csrc/kernels/cuda/predict.cu)
foreach(real float double)
  add_cuda_objects(treeattn_cuda_${real} csrc/kernels/cuda/kernels.cu)
  target_compile_definitions(treeattn_cuda_${real} PRIVATE TREEATTN_REAL=${real})
endforeach()

set_target_properties(treeattn_ops PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
target_compile_definitions(treeattn_ops PRIVATE TREEATTN_WITH_CUDA)
# Torch's own CUDA runtime may be another version; neither must see the other's symbols.
target_link_options(treeattn_ops PRIVATE LINKER:--exclude-libs,ALL)
