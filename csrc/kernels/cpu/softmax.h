// The softmax over a slot's inputs and its gradient, for a vector of slots at a time.
#pragma once

#include "simd/math.h"

namespace treeattn::cpu {
namespace {

// A sum over a line whose error does not grow with its length: four chains within each block, and a
// compensated sum across the blocks. `term(a, b)` takes a band, or a vector, of each of two lines.
template <class Term>
TREEATTN_INLINE Vec careful_sum(Vec* a, Vec* b, int64_t n, Term term) {
  Vec sum{}, lost{};
  const int64_t whole = n / kBand;
  for (int64_t i = 0; i < whole;) {
    Band part{};
    for (const int64_t end = std::min(whole, i + 32); i < end; ++i)
      part = part + term(bands(a)[i], bands(b)[i]);
    const Vec block = sum_band(part) + lost, next = sum + block;
    lost = block - (next - sum);
    sum = next;
  }
  for (int64_t i = whole * kBand; i < n; ++i) lost += term(a[i], b[i]);
  return sum + lost;
}

TREEATTN_INLINE Vec dot(Vec* first, Vec* second, int64_t n) {
  return careful_sum(first, second, n, [](auto& a, auto& b) TREEATTN_LAMBDA { return a * b; });
}

// `v` in the form of `form`.
TREEATTN_INLINE Vec like(const Vec&, Vec v) { return v; }
TREEATTN_INLINE Band like(const Band&, Vec v) { return all(v); }

// From `count` rows of n logits to a line of n vectors. Meanwhile it fetches as much from `ahead`:
// the processor cannot foresee such short rows.
template <class Rows>
TREEATTN_INLINE void softmax(Rows logits, int64_t count, int64_t n, Vec* line, const char*& ahead) {
  rows_to_lanes(logits, count, n, line, 1);
  Band tops = band_of([&](int q) { return line[std::max<int64_t>(n - 1 - q, 0)]; });
  for (int64_t i = 0; i < n / kBand; ++i) tops = max(tops, bands(line)[i]);
  const Vec top = max(max(tops.at[0], tops.at[1]), max(tops.at[2], tops.at[3]));
  const char* next = ahead;
  const Vec scale = 1 / careful_sum(line, line, n, [top, &next](auto& x, auto&) TREEATTN_LAMBDA {
#pragma GCC unroll 4
                      for (size_t i = 0; i < sizeof x; i += 64) __builtin_prefetch(next + i, 0, 2);
                      next += sizeof x;
                      const auto weight = exp(x - like(x, top));
                      x = weight;
                      return weight;
                    });
  ahead = next;
#pragma GCC unroll 4
  for (int64_t i = 0; i < n; ++i) line[i] *= scale;
}

// The logits' gradient is s_i (grad_i - sum_j s_j grad_j). The mean is removed twice, or its
// rounding error would swamp the small gradient of a nearly certain selection.
template <class Rows>
TREEATTN_INLINE void softmax_backward(Vec* s, Vec* grad, int64_t n, Rows grad_logits,
                                      int64_t count) {
  const Vec mean = dot(s, grad, n);
  const Vec rest = careful_sum(
      s, grad, n, [mean](auto& a, auto& b) TREEATTN_LAMBDA { return a * (b - like(b, mean)); });
  lanes_to_rows<false>([=](int64_t i) { return s[i] * (grad[i] - mean - rest); }, n, grad_logits,
                       count);
}

}  // namespace
}  // namespace treeattn::cpu
