// A run is some consecutive inputs whose truth is decided by one small number, its entry. A table
// with a line for each entry then stands for the run's part of the select stage, and a histogram
// of the entries for its gradient. No table or fold subtracts, so each keeps its relative
// precision.
#pragma once

#include <vector>

#include "kernels/cpu/vec.h"

namespace treeattn::cpu {
namespace {

// Two slot vectors are looked up together.
struct Pair {
  Vec a, b;

  TREEATTN_INLINE Pair& operator+=(const Pair& other) {
    a += other.a, b += other.b;
    return *this;
  }
  TREEATTN_INLINE Pair operator+(Pair other) const { return other += *this; }
};

struct PairOfLines {
  Vec *a, *b;

  TREEATTN_INLINE Pair operator[](int64_t i) const { return {a[i], b[i]}; }
  TREEATTN_INLINE void set(int64_t i, const Pair& v) const { a[i] = v.a, b[i] = v.b; }
  TREEATTN_INLINE void add(int64_t i, const Pair& v) const { a[i] += v.a, b[i] += v.b; }
};

struct Run {
  enum Kind {
    bits,    // input j holds where bit j of the entry is set
    ladder,  // input j holds where the entry is above j
    menu,    // input j holds where the entry is j + 1
  } kind;
  int64_t first;
  int size;
  int column = 0;
  int offset = 0;  // of its table, within a block of tables

  int entries() const { return kind == bits ? 1 << size : size + 1; }
};

inline std::vector<Run> runs_of_bits(int64_t inputs, int64_t rows) {
  const int64_t count = ceil_div(inputs, rows < 32 ? 2 : rows < 384 ? 4 : 5);
  std::vector<Run> runs;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = inputs * i / count;
    runs.push_back({Run::bits, first, static_cast<int>(inputs * (i + 1) / count - first)});
  }
  return runs;
}

// Ascending thresholds on a column make a ladder, and ascending disjoint ranges a menu.
inline std::vector<Run> runs_of_ranges(const int32_t* ranges, int64_t inputs) {
  std::vector<Run> runs;
  for (int64_t i = 0; i < inputs; ++i) {
    const int32_t *range = ranges + 3 * i, *last = range - 3;
    const Run::Kind kind = range[2] == 255 ? Run::ladder : Run::menu;
    if (i > 0 && runs.back().kind == kind && last[0] == range[0] &&
        range[1] > last[kind == Run::ladder ? 1 : 2]) {
      ++runs.back().size;
    } else {
      runs.push_back({kind, i, 1, range[0]});
    }
  }
  return runs;
}

// table[entry] = the sum of the selections of the inputs that have the value `half`.
TREEATTN_INLINE void fill_table(const Run& run, int half, PairOfLines s, Pair* table) {
  const int n = run.size;
  Pair sum{};
  s.a += run.first, s.b += run.first;
  if (run.kind == Run::bits) {
    table[0] = sum;
    for (int j = 0; j < n; ++j) {
      const Pair weight = s[j];
      Pair* upper = table + (1 << j);
      for (int e = 0; e < 1 << j; ++e) {
        const Pair without = table[e];
        if (!half) upper[e] = without;
        (half ? upper : table)[e] = without + weight;
      }
    }
  } else if (half) {
    table[0] = sum;
    for (int j = 0; j < n; ++j) table[j + 1] = run.kind == Run::ladder ? sum += s[j] : s[j];
  } else {
    table[n] = sum;
    for (int j = n - 1; j >= 0; --j) table[j] = sum += s[j];
    sum = Pair{};
    for (int j = 1; run.kind == Run::menu && j < n; ++j) table[j + 1] += sum += s[j - 1];
  }
}

// The transpose of `fill_table`, which adds to `grad` and spoils the histogram.
TREEATTN_INLINE void fold_histogram(const Run& run, int half, Pair* histogram, PairOfLines grad) {
  const int n = run.size;
  Pair sum{};
  grad.a += run.first, grad.b += run.first;
  if (run.kind == Run::bits) {
    for (int j = n - 1; j >= 0; --j, sum = Pair{}) {
      for (int e = 0; e < 1 << j; ++e) {
        const Pair lower = histogram[e], upper = histogram[e + (1 << j)];
        sum += half ? upper : lower;
        histogram[e] = lower + upper;
      }
      grad.add(j, sum);
    }
  } else if (half) {
    for (int j = n - 1; j >= 0; --j)
      grad.add(j, run.kind == Run::ladder ? sum += histogram[j + 1] : histogram[j + 1]);
  } else {
    for (int j = 0; j < n; ++j) grad.add(j, sum += histogram[j]);
    sum = Pair{};
    for (int j = n - 2; run.kind == Run::menu && j >= 0; --j) grad.add(j, sum += histogram[j + 2]);
  }
}

}  // namespace
}  // namespace treeattn::cpu
