# The instruction sets of csrc/include/treeattn/isa.h, and the compiler flags of each.
include_guard(GLOBAL)

set(TREEATTN_ISAS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND TREEATTN_ISAS avx2 avx512)
endif()
set(TREEATTN_FLAGS_baseline "")
set(TREEATTN_FLAGS_avx2 -mavx2 -mfma)
set(TREEATTN_FLAGS_avx512 ${TREEATTN_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
