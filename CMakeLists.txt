cmake_minimum_required(VERSION 3.24)
project(treeattn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

# Outside a Python build there is only inference, which needs neither Python nor torch.
if(NOT SKBUILD)
  include(cmake/engine.cmake)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
include(cmake/engine.cmake)
include(cmake/refine.cmake)
include(cmake/ops.cmake)
include(cmake/cuda.cmake)
