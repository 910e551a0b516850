// The run-time choice between the instruction sets that the CPU kernels are compiled for.
//
// Call these only from files compiled for the baseline: the linker keeps one copy of an inline
// function, and that copy must run on every CPU. cmake/isa.cmake has each set's compiler flags.
#pragma once

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

namespace treeattn {

enum class Isa { baseline, avx2, avx512 };

inline const char* isa_name(Isa isa) {
  return isa == Isa::avx512 ? "avx512" : isa == Isa::avx2 ? "avx2" : "baseline";
}

inline bool isa_supported(Isa isa) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::baseline;
}

// The set that TREEATTN_ISA names, or else the widest that this CPU has. The variable is read on
// every call. Throws std::invalid_argument if it names an unknown or unsupported set.
inline Isa active_isa() {
  const char* forced = std::getenv("TREEATTN_ISA");
  const bool choose = forced == nullptr || *forced == '\0';
  for (Isa isa : {Isa::avx512, Isa::avx2, Isa::baseline}) {
    if (!choose && std::strcmp(forced, isa_name(isa)) != 0) continue;
    if (isa_supported(isa)) return isa;
    if (!choose) {
      throw std::invalid_argument(std::string("TREEATTN_ISA is ") + forced +
                                  ", which this CPU does not support");
    }
  }
  throw std::invalid_argument(std::string("TREEATTN_ISA is '") + forced +
                              "'; expected baseline, avx2 or avx512");
}

// Declares, and then picks, a function that is compiled once in a namespace for each set.
#define TREEATTN_FOR_EACH_ISA(...) \
  namespace baseline {             \
  __VA_ARGS__                      \
  }                                \
  namespace avx2 {                 \
  __VA_ARGS__                      \
  }                                \
  namespace avx512 {               \
  __VA_ARGS__                      \
  }
#if defined(__x86_64__)
#define TREEATTN_ON(isa, ...)               \
  (isa == Isa::avx512 ? avx512::__VA_ARGS__ \
   : isa == Isa::avx2 ? avx2::__VA_ARGS__   \
                      : baseline::__VA_ARGS__)
#else
#define TREEATTN_ON(isa, ...) (void(isa), baseline::__VA_ARGS__)
#endif

}  // namespace treeattn
