// A factor is some consecutive inputs whose truth is decided by one small number, its digit. A run
// is some consecutive factors, whose digits make one number, its entry. A table with a line for
// each entry then stands for the run's part of the select stage, and a histogram of the entries for
// its gradient. No table or fold subtracts, so each keeps its relative precision.
#pragma once

#include <vector>

#include "kernels/cpu/tiling.h"

namespace treeattn::cpu {
namespace {

constexpr int kMaxEntries = 256;
constexpr int kMaxBits = 6;  // of a run with several factors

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
  TREEATTN_INLINE PairOfLines from(int64_t i) const { return {a + i, b + i}; }
  TREEATTN_INLINE void set(int64_t i, const Pair& v) const { a[i] = v.a, b[i] = v.b; }
  TREEATTN_INLINE void add(int64_t i, const Pair& v) const { a[i] += v.a, b[i] += v.b; }
};

// A bit is a ladder of one input.
struct Factor {
  enum Kind {
    ladder,  // input j holds where the digit is above j
    menu,    // input j holds where the digit is j + 1
  } kind;
  int size;
  int64_t first, column;

  int digits() const { return size + 1; }
};

struct Run {
  const Factor *begin, *end;  // the first has the least significant digit
  int entries;
  int offset = 0;  // of its table, within a block of tables

  // How many bits it has, if it has nothing else.
  int bits() const { return entries == 1 << (end - begin) ? end - begin : 0; }
};

// Ascending thresholds on a column make a ladder, and ascending disjoint ranges a menu.
inline std::vector<Factor> factors_of(const Problem<Real>& p) {
  std::vector<Factor> factors;
  for (int64_t i = 0; i < p.inputs; ++i) {
    if (p.input == Input::bits) {
      factors.push_back({Factor::ladder, 1, i, i});
      continue;
    }
    const int32_t* range = p.ranges + 3 * i;
    const Factor::Kind kind = range[2] == 255 ? Factor::ladder : Factor::menu;
    if (i > 0 && factors.back().kind == kind && factors.back().column == range[0] &&
        factors.back().digits() < kMaxEntries &&
        range[1] > range[kind == Factor::ladder ? -2 : -1]) {
      ++factors.back().size;
    } else {
      factors.push_back({kind, 1, i, range[0]});
    }
  }
  return factors;
}

// A longer run saves lookups, but its table must be paid for by the rows of a tile.
inline std::vector<Run> runs_of(const std::vector<Factor>& factors, int64_t rows) {
  const int64_t most = std::clamp<int64_t>(rows / 8, 4, 1 << kMaxBits);
  std::vector<Run> runs;
  for (const Factor& factor : factors) {
    if (runs.empty() || runs.back().entries * factor.digits() > most)
      runs.push_back({&factor, &factor, 1});
    runs.back().entries *= factor.digits();
    ++runs.back().end;
  }
  return runs;
}

// Adds the factor's digit times `weight` to `to[r]`, for some rows of codes.
inline void add_digits(const Problem<Real>& p, const Factor& factor, int weight, Range rows,
                       uint16_t* to) {
  uint8_t of_code[256] = {};
  for (int j = 0; j < factor.size; ++j) {
    const int32_t* range = p.ranges + 3 * (factor.first + j);
    const int end = factor.kind == Factor::ladder && j + 1 < factor.size ? range[4] : range[2] + 1;
    std::fill(of_code + range[1], of_code + end, j + 1);
  }
  const uint8_t* x = static_cast<const uint8_t*>(p.x) + factor.column;
  const int64_t columns = p.columns;
#pragma GCC unroll 4
  for (int64_t r = rows.begin; r < rows.end; ++r) *to++ += of_code[x[r * columns]] * weight;
}

// table[digit] = the sum of the selections of the inputs that have the value `half`.
TREEATTN_INLINE void fill_table(const Factor& factor, int half, PairOfLines lines, Pair* table) {
  const int n = factor.size;
  const PairOfLines s = lines.from(factor.first);
  Pair sum{};
  if (half) {
    table[0] = sum;
    if (factor.kind == Factor::ladder) {
      for (int j = 0; j < n; ++j) table[j + 1] = sum += s[j];
    } else {
      for (int j = 0; j < n; ++j) table[j + 1] = s[j];
    }
  } else {
    table[n] = sum;
    for (int j = n - 1; j >= 0; --j) table[j] = sum += s[j];
    sum = Pair{};
    for (int j = 1; factor.kind == Factor::menu && j < n; ++j) table[j + 1] += sum += s[j - 1];
  }
}

// The transpose of `fill_table`, which adds to the gradient. The true half ignores digit 0.
TREEATTN_INLINE void fold_histogram(const Factor& factor, int half, const Pair* histogram,
                                    PairOfLines lines) {
  const int n = factor.size;
  const PairOfLines grad = lines.from(factor.first);
  Pair sum{};
  if (half && factor.kind == Factor::ladder) {
    for (int j = n - 1; j >= 0; --j) grad.add(j, sum += histogram[j + 1]);
  } else if (half) {
    for (int j = 0; j < n; ++j) grad.add(j, histogram[j + 1]);
  } else {
    for (int j = 0; j < n; ++j) grad.add(j, sum += histogram[j]);
    sum = Pair{};
    for (int j = n - 2; factor.kind == Factor::menu && j >= 0; --j)
      grad.add(j, sum += histogram[j + 2]);
  }
}

// The true half of a run of bits has tables of only a few sizes, whose steps are written out.
template <int Bits>
TREEATTN_INLINE void fill_bits(const Pair (&s)[kMaxBits], const Pair& sum, Pair* table) {
  if constexpr (Bits == 0) {
    table->a = sum.a, table->b = sum.b;
  } else {
    fill_bits<Bits - 1>(s, sum, table);
    fill_bits<Bits - 1>(s, sum + s[Bits - 1], table + (1 << (Bits - 1)));
  }
}

// Returns the sum of the histogram, of which `part` picks one vector of the pair.
template <int Bits>
TREEATTN_INLINE Vec fold_bits(const Pair* histogram, Vec Pair::* part, Vec (&grad)[kMaxBits]) {
  if constexpr (Bits == 0) {
    return histogram->*part;
  } else {
    const Vec lower = fold_bits<Bits - 1>(histogram, part, grad);
    const Vec upper = fold_bits<Bits - 1>(histogram + (1 << (Bits - 1)), part, grad);
    grad[Bits - 1] += upper;
    return lower + upper;
  }
}

// Calls `function` with the number as a constant.
template <int Bits = kMaxBits, class Function>
TREEATTN_INLINE void with_bits(int bits, Function function) {
  if (bits == Bits) return function(std::integral_constant<int, Bits>());
  if constexpr (Bits > 1) with_bits<Bits - 1>(bits, function);
}

TREEATTN_INLINE void fill_table(const Run& run, int half, PairOfLines s, Pair* table) {
  if (half && run.bits()) {
    return with_bits(run.bits(), [&](auto bits) TREEATTN_LAMBDA {
      Pair weights[kMaxBits];
#pragma GCC unroll 6
      for (int j = 0; j < bits.value; ++j) weights[j] = s[run.begin->first + j];
      fill_bits<bits.value>(weights, Pair{}, table);
    });
  }
  fill_table(*run.begin, half, s, table);
  int filled = run.begin->digits();
  for (const Factor* factor = run.begin + 1; factor < run.end; filled *= factor++->digits()) {
    Pair own[kMaxEntries / 2];
    fill_table(*factor, half, s, own);
    for (int digit = factor->size; digit >= half; --digit) {
      const Pair weight = own[digit];
      Pair* to = table + digit * filled;
      for (int e = 0; e < filled; ++e) to[e] = table[e] + weight;
    }
  }
}

// This one spoils the histogram.
TREEATTN_INLINE void fold_histogram(const Run& run, int half, Pair* histogram, PairOfLines grad) {
  if (half && run.bits()) {
    return with_bits(run.bits(), [&](auto bits) TREEATTN_LAMBDA {
      const auto fold = [&](Vec Pair::* part, Vec* to) TREEATTN_LAMBDA {
        Vec sums[kMaxBits];
#pragma GCC unroll 6
        for (int j = 0; j < bits.value; ++j) sums[j] = to[j];
        fold_bits<bits.value>(histogram, part, sums);
#pragma GCC unroll 6
        for (int j = 0; j < bits.value; ++j) to[j] = sums[j];
      };
      fold(&Pair::a, grad.a + run.begin->first), fold(&Pair::b, grad.b + run.begin->first);
    });
  }
  int left = run.entries;
  for (const Factor* factor = run.end - 1; factor > run.begin; --factor) {
    left /= factor->digits();
    Pair own[kMaxEntries / 2];
    for (int digit = half; digit <= factor->size; ++digit) {
      Pair sum{};
      for (int e = 0; e < left; ++e) {
        const Pair count = histogram[digit * left + e];
        sum += count;
        if (digit) histogram[e] += count;
      }
      own[digit] = sum;
    }
    fold_histogram(*factor, half, own, grad);
  }
  fold_histogram(*run.begin, half, histogram, grad);
}

}  // namespace
}  // namespace treeattn::cpu
