# An outside project that uses the engine through CMake, with neither Python nor torch.
cmake_minimum_required(VERSION 3.24)
project(treeattn_native_tests LANGUAGES CXX)

add_subdirectory(../.. treeattn)
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)

add_executable(replay replay.cpp)
target_link_libraries(replay PRIVATE treeattn::engine)

add_executable(fuzz fuzz.cpp)
target_link_libraries(fuzz PRIVATE treeattn::engine)

# The AVX-512 kernel on SIMDe's portable intrinsics, linked in place of the baseline kernel.
add_library(wide_kernel OBJECT EXCLUDE_FROM_ALL ${csrc}/engine/block_kernel.cpp)
target_include_directories(wide_kernel PRIVATE ${csrc} simde_as_intrinsics)
target_compile_definitions(wide_kernel PRIVATE TREEATTN_VECTOR_BYTES=64 TREEATTN_ISA=baseline)
target_compile_options(wide_kernel PRIVATE -Wno-psabi)
target_compile_features(wide_kernel PRIVATE cxx_std_17)
add_executable(replay_wide EXCLUDE_FROM_ALL replay.cpp $<TARGET_OBJECTS:wide_kernel>)
target_link_libraries(replay_wide PRIVATE treeattn::engine)
