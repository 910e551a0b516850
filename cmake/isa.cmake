# The instruction sets of csrc/simd/dispatch.h, and the compiler flags of each.
include_guard(GLOBAL)

# Compiles `sources` once for each set, with further compiler options, and links that into `target`.
#
# Static libraries are linked after the target's own files, and in this order. Of an inline function
# from the standard library the linker keeps the first copy, so it runs wherever any caller does.
function(treeattn_add_for_each_isa target name sources)
  set(isas baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
    list(APPEND isas avx2 avx512)
  endif()
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  foreach(isa IN LISTS isas)
    add_library(${name}_${isa} STATIC EXCLUDE_FROM_ALL ${sources})
    set(csrc ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../csrc)
    target_include_directories(${name}_${isa} PRIVATE ${csrc} ${csrc}/include)
    target_compile_options(${name}_${isa} PRIVATE -DTREEATTN_ISA=${isa} ${${isa}} ${ARGN})
    target_link_libraries(${target} PRIVATE ${name}_${isa})
  endforeach()
endfunction()
