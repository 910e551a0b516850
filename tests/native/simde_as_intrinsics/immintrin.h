// Stands in for the compiler's header, so that the AVX-512 kernel runs on any CPU.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#undef _mm512_madd_epi16  // SIMDe 0.7 gets this alias wrong
#define _mm512_madd_epi16 simde_mm512_madd_epi16
