// The softmax over a slot's inputs and its gradient, for a vector of slots at a time.
#pragma once

#include "kernels/cpu/vec_math.h"

namespace treeattn::cpu {
namespace {

// A sum of term(0) to term(n - 1) whose error does not grow with n: four chains within each block,
// and a compensated sum across the blocks.
template <class Term>
TREEATTN_INLINE Vec careful_sum(int64_t n, Term term) {
  Vec sum{}, lost{};
  for (int64_t i = 0; i < n;) {
    const int64_t end = std::min(n, i + 64);
    Vec part[4] = {};
    for (; i + 4 <= end; i += 4)
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) part[j] += term(i + j);
    for (; i < end; ++i) part[0] += term(i);
    const Vec block = (part[0] + part[1]) + (part[2] + part[3]) + lost, next = sum + block;
    lost = block - (next - sum);
    sum = next;
  }
  return sum;
}

inline void softmax(Vec* line, int64_t n) {
  Vec top = line[0], other = line[n - 1];
  for (int64_t i = 1; i < n; i += 2) top = max(top, line[i]), other = max(other, line[i - 1]);
  top = max(top, other);
  const Vec scale = 1 / careful_sum(n, [&](int64_t i) { return line[i] = exp(line[i] - top); });
  for (int64_t i = 0; i < n; ++i) line[i] *= scale;
}

// grad_i becomes s_i (grad_i - sum_j s_j grad_j). The mean is removed twice, or its rounding error
// would swamp the small gradient of a nearly certain selection.
inline void softmax_backward(const Vec* s, Vec* grad, int64_t n) {
  const Vec mean = careful_sum(n, [&](int64_t i) { return s[i] * grad[i]; });
  const Vec rest = careful_sum(n, [&](int64_t i) { return s[i] * (grad[i] - mean); });
  for (int64_t i = 0; i < n; ++i) grad[i] = s[i] * (grad[i] - mean - rest);
}

}  // namespace
}  // namespace treeattn::cpu
