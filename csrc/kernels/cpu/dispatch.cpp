#include "kernels/cpu/kernels.h"
#include "treeattn/isa.h"

namespace treeattn::cpu {

// passes.cpp is compiled once for each of these namespaces and each Real.
#define TREEATTN_DECLARE(isa)                                                              \
  namespace isa {                                                                          \
  void run(const Problem<float>&, const Outputs<float>&, const Threads&, const Memo&);     \
  void run(const Problem<double>&, const Outputs<double>&, const Threads&, const Memo&);   \
  void run(const Problem<float>&, const Gradients<float>&, const Threads&, const Memo&);   \
  void run(const Problem<double>&, const Gradients<double>&, const Threads&, const Memo&); \
  }
TREEATTN_DECLARE(baseline)
TREEATTN_DECLARE(avx2)
TREEATTN_DECLARE(avx512)

template <class... Args>
static void dispatch(const Args&... args) {
  switch (active_isa()) {
#if defined(__x86_64__)
    case Isa::avx512:
      return avx512::run(args...);
    case Isa::avx2:
      return avx2::run(args...);
#endif
    default:
      return baseline::run(args...);
  }
}

template <class Real>
void forward(const Problem<Real>& problem, const Outputs<Real>& outputs, const Threads& threads,
             const Memo& memo) {
  dispatch(problem, outputs, threads, memo);
}

template <class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& grads, const Threads& threads,
              const Memo& memo) {
  dispatch(problem, grads, threads, memo);
}

template void forward(const Problem<float>&, const Outputs<float>&, const Threads&, const Memo&);
template void forward(const Problem<double>&, const Outputs<double>&, const Threads&, const Memo&);
template void backward(const Problem<float>&, const Gradients<float>&, const Threads&, const Memo&);
template void backward(const Problem<double>&, const Gradients<double>&, const Threads&,
                       const Memo&);

}  // namespace treeattn::cpu
