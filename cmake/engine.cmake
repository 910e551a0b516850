# Inference, which needs neither Python nor torch:
#   treeattn::header  one row at a time, header-only
#   treeattn::engine  the batch engine
# A Python build adds the module treeattn._engine and ships the headers.
include_guard(GLOBAL)
include(${CMAKE_CURRENT_LIST_DIR}/isa.cmake)
set(csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc)

add_library(treeattn_header INTERFACE)
add_library(treeattn::header ALIAS treeattn_header)
target_include_directories(treeattn_header INTERFACE ${csrc}/include)
target_compile_features(treeattn_header INTERFACE cxx_std_17)

# Built only on demand, so that a microcontroller's toolchain never sees it.
add_library(treeattn_engine STATIC EXCLUDE_FROM_ALL
  ${csrc}/engine/circuit.cpp
  ${csrc}/engine/engine.cpp
  ${csrc}/engine/plan.cpp
  ${csrc}/engine/plan_conditions.cpp
  ${csrc}/engine/plan_projection.cpp
  ${csrc}/engine/plan_sums.cpp
  ${csrc}/engine/plan_trees.cpp
  ${csrc}/engine/row_reader.cpp
  ${csrc}/engine/staged_engine.cpp
  ${csrc}/engine/walker.cpp
  ${csrc}/format/decode.cpp
  ${csrc}/format/encode.cpp
  ${csrc}/format/tables.cpp)
add_library(treeattn::engine ALIAS treeattn_engine)
target_include_directories(treeattn_engine PRIVATE ${csrc})
target_link_libraries(treeattn_engine PUBLIC treeattn_header PRIVATE -pthread)

foreach(kernel block stage)
  treeattn_add_for_each_isa(treeattn_engine treeattn_${kernel} ${csrc}/engine/${kernel}_kernel.cpp
    $<$<NOT:$<CONFIG:Debug>>:-O3>)
endforeach()

if(SKBUILD)
  pybind11_add_module(_engine NO_EXTRAS ${csrc}/bindings/engine_module.cpp)
  target_include_directories(_engine PRIVATE ${csrc})
  target_link_libraries(_engine PRIVATE treeattn_engine)
  install(TARGETS _engine DESTINATION treeattn)
  install(DIRECTORY ${csrc}/include DESTINATION treeattn PATTERN engine.h EXCLUDE)
endif()
