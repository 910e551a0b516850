// Floats as unsigned keys, so that every condition on a column is a range of keys.
#pragma once

#include "engine/program.h"
#include "format/forest.h"
#include "treeattn/model.h"

namespace treeattn {

// x > t exactly where key_of(x) < key_of(t). Both zeros share a key, and NaN has the highest.
inline uint32_t key_of(float value) {
  const uint32_t bits = float_bits(value);
  return is_nan(bits) ? kNanKey : bits >> 31 ? bits : 0x80000000u - bits;
}

// The keys for which key - low <= span, modulo 2^32.
struct KeyRange {
  uint32_t low, span;
};

// Where a condition on a column holds.
inline KeyRange range_of(const Forest::Test& test) {
  if (test.kind == kMissing) return {kNanKey, 0};
  const uint32_t key = key_of(test.value);
  if (test.kind == kEquals) return {key, 0};
  return test.if_missing ? KeyRange{kNanKey, key} : KeyRange{0, key - 1};
}

}  // namespace treeattn
