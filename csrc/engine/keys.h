// Floats as unsigned keys, so that every condition on a column is a range of keys.
#pragma once

#include "engine/program.h"
#include "treeattn/model.h"

namespace treeattn {

// x > t exactly where key_of(x) < key_of(t). Both zeros share a key, and NaN has the highest.
inline uint32_t key_of(float value) {
  const uint32_t bits = float_bits(value);
  return is_nan(bits) ? kNanKey : bits >> 31 ? bits : 0x80000000u - bits;
}

}  // namespace treeattn
