# The operator library, on torch's stable ABI and free of Python symbols, and the module that loads it.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_DIR}/lib" NO_DEFAULT_PATH NO_CACHE REQUIRED)

add_library(treeattn_ops SHARED
  csrc/bindings/backend.cpp
  csrc/bindings/cuda_call.cpp
  csrc/bindings/eager_ops.cpp
  csrc/bindings/library.cpp
  csrc/bindings/predict_op.cpp
  csrc/bindings/training_ops.cpp
  csrc/kernels/cpu/dispatch.cpp
  csrc/kernels/cpu/fallback.cpp)
target_include_directories(treeattn_ops PRIVATE csrc csrc/include)
target_include_directories(treeattn_ops SYSTEM PRIVATE "${TORCH_DIR}/include")
target_compile_definitions(treeattn_ops PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(treeattn_ops PRIVATE treeattn_engine "${TORCH_CPU_LIBRARY}" ${CMAKE_DL_LIBS})

foreach(real float double)
  treeattn_add_for_each_isa(treeattn_ops treeattn_passes_${real} csrc/kernels/cpu/passes.cpp
    -DTREEATTN_REAL=${real} -O2 -ftree-vectorize -ffp-contract=fast)
endforeach()

pybind11_add_module(_C NO_EXTRAS csrc/bindings/ops_module.cpp)
target_include_directories(_C PRIVATE csrc)
target_link_libraries(_C PRIVATE treeattn_ops)

if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()
set_target_properties(_C PROPERTIES INSTALL_RPATH "${origin}")
set_target_properties(treeattn_ops PROPERTIES INSTALL_RPATH "${origin}/../torch/lib")
install(TARGETS _C treeattn_ops LIBRARY DESTINATION treeattn)
