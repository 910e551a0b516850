# The CUDA kernels, linked into the operator library with a static CUDA runtime, so that the library
# loads where there is no driver and against a torch built for the CPU.
find_program(nvcc nvcc NO_CACHE)
if(nvcc OR CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX})
  set(has_nvcc ON)
endif()
option(TREEATTN_CUDA "Build the CUDA kernels" ${has_nvcc})
if(NOT TREEATTN_CUDA)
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

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The CUDA kernels need nvcc 12 or newer, but ${CMAKE_CUDA_COMPILER} is "
          "${CMAKE_CUDA_COMPILER_VERSION}. CMAKE_ARGS=-DTREEATTN_CUDA=OFF builds without them.")
endif()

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

target_compile_definitions(treeattn_ops PRIVATE TREEATTN_WITH_CUDA)
# Torch's own CUDA runtime may be another version; neither must see the other's symbols.
target_link_options(treeattn_ops PRIVATE LINKER:--exclude-libs,ALL)
