#include "bindings/backend.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "bindings/checks.h"
#include "bindings/cuda_call.h"
#include "kernels/cuda/kernels.h"

namespace treeattn::bindings {
namespace {

cpu::Threads torch_threads() {
  return {torch::stable::get_num_threads(),
          [](int64_t n, const std::function<void(int64_t)>& task) {
            torch::stable::parallel_for(0, n, 1, [&](int64_t begin, int64_t end) {
              for (int64_t i = begin; i < end; ++i) task(i);
            });
          }};
}

// Only memory on the host can be looked at without waiting for a device.
template <class Real>
void check_indices(const Problem<Real>& p) {
  for (int64_t i = 0; p.ranges && i < p.inputs; ++i) {
    const int32_t* r = p.ranges + 3 * i;
    require(0 <= r[0] && r[0] < p.columns && 0 <= r[1] && r[1] <= r[2] && r[2] <= 255, "ranges[", i,
            "] must be a column below ", p.columns, ", then 0 <= low <= high <= 255, but is (",
            r[0], ", ", r[1], ", ", r[2], ")");
  }
  for (int64_t row = 0; p.label && row < p.rows; ++row) {
    require(0 <= p.label[row] && p.label[row] < p.outputs, "a label must be from 0 to ",
            p.outputs - 1, ", but row ", row, " has ", p.label[row]);
  }
  uint32_t highest = 0;
  for (int64_t i = 0, count = p.trees * p.n_nodes() * p.slots * p.listed; i < count; ++i)
    highest = std::max<uint32_t>(highest, p.shortlist[i]);
  require(!p.shortlist || highest < p.inputs, "a shortlist must hold inputs from 0 to ",
          p.inputs - 1, ", but has ", static_cast<int32_t>(highest));
}

template <class Real, class Results>
void run_on_cuda(const Tensor& like, const Problem<Real>& problem, const Results& results,
                 const Memo& memo) {
  const CudaCall call(like);
  if constexpr (kCudaBuilt) cuda::run(problem, results, call.device(), memo);
}

}  // namespace

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Outputs<Real>& outputs,
         const Memo& memo) {
  if (like.is_cuda()) return run_on_cuda(like, problem, outputs, memo);
  check_indices(problem);
  cpu::forward(problem, outputs, torch_threads(), memo);
}

template <class Real>
void run(const Tensor& like, const Problem<Real>& problem, const Gradients<Real>& grads,
         const Memo& memo) {
  if (like.is_cuda()) return run_on_cuda(like, problem, grads, memo);
  check_indices(problem);
  cpu::backward(problem, grads, torch_threads(), memo);
}

template void run(const Tensor&, const Problem<float>&, const Outputs<float>&, const Memo&);
template void run(const Tensor&, const Problem<double>&, const Outputs<double>&, const Memo&);
template void run(const Tensor&, const Problem<float>&, const Gradients<float>&, const Memo&);
template void run(const Tensor&, const Problem<double>&, const Gradients<double>&, const Memo&);

}  // namespace treeattn::bindings
