#include "simd/dispatch.h"
#include "kernels/cpu/kernels.h"

namespace treeattn::cpu {

// passes.cpp is compiled once for each instruction set and each Real.
TREEATTN_FOR_EACH_ISA(
    void run(const Problem<float>&, const Outputs<float>&, const Threads&, const Memo&);
    void run(const Problem<double>&, const Outputs<double>&, const Threads&, const Memo&);
    void run(const Problem<float>&, const Gradients<float>&, const Threads&, const Memo&);
    void run(const Problem<double>&, const Gradients<double>&, const Threads&, const Memo&);)

template <class Real>
void forward(const Problem<Real>& problem, const Outputs<Real>& outputs, const Threads& threads,
             const Memo& memo) {
  const Isa isa = active_isa();
  TREEATTN_ON(isa, run(problem, outputs, threads, memo));
}

template <class Real>
void backward(const Problem<Real>& problem, const Gradients<Real>& grads, const Threads& threads,
              const Memo& memo) {
  const Isa isa = active_isa();
  TREEATTN_ON(isa, run(problem, grads, threads, memo));
}

template void forward(const Problem<float>&, const Outputs<float>&, const Threads&, const Memo&);
template void forward(const Problem<double>&, const Outputs<double>&, const Threads&, const Memo&);
template void backward(const Problem<float>&, const Gradients<float>&, const Threads&, const Memo&);
template void backward(const Problem<double>&, const Gradients<double>&, const Threads&,
                       const Memo&);

}  // namespace treeattn::cpu
