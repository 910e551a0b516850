"""How generated code reads a value: as a key, which is a whole number in the values' order."""

from dataclasses import dataclass

import numpy as np

from treeattn.model.export.c.code import Code

MISSING = -(2**31)  # the key of NaN and of padding
_BEYOND = 2**30  # any whole value that is read

_FLOAT_KEY = """\
TREEATTN_INLINE int32_t @float_key(float x) {
  int32_t bits, size;
  TREEATTN_COPY(&bits, &x, sizeof bits);
  size = bits & 0x7fffffff;
  return size > 0x7f800000 ? INT32_MIN : bits < 0 ? -size : size;
}"""
_ROUGH_KEY = """\
// Ordered like the floats from zero up, with NaN and negative numbers below those.
TREEATTN_INLINE int32_t @rough_key(float x) {
  uint32_t bits;
  TREEATTN_COPY(&bits, &x, sizeof bits);
  return (int32_t)(bits + 0x7fffff);
}"""
_FLOAT_STEPS = """\
// floor(x * 2^exponent) for the float with this key. It is exact up to 2^26 in size.
TREEATTN_INLINE int32_t @float_steps(int32_t key, int exponent) {
  const int32_t size = key < 0 ? -key : key;
  const int biased = (int)(size >> 23), drop = 150 - exponent - (biased ? biased : 1);
  int32_t mantissa = biased ? (size & 0x7fffff) | 0x800000 : size;
  if (key < 0) mantissa = -mantissa;
  if (drop < -2 || biased == 255) return mantissa * 8;
  return drop < 0 ? mantissa * (1 << -drop) : mantissa >> (drop < 31 ? drop : 31);
}"""
_WHOLE_STEPS = """\
// floor(x * 2^exponent). It is exact up to 2^26 in size.
TREEATTN_INLINE int32_t @whole_steps(int32_t x, int exponent) {
  const int up = exponent < 26 ? exponent : 26;
  int32_t reach;
  if (up <= 0) return x >> (up > -31 ? -up : 31);
  reach = (int32_t)0x4000000 >> up;
  return (x > reach ? reach : x < -reach ? -reach : x) * ((int32_t)1 << up);
}"""


@dataclass(frozen=True)
class Values:
    """The elements of a C array."""

    kind: str  # the C type
    of_floats: bool  # whether the keys are those of floats, and not the numbers themselves
    may_miss: bool
    marks: tuple[int, ...] = ()  # whole numbers that stand for a missing value

    def key(self, code: Code, element: str) -> str:
        if self.kind == "float":
            return f"{code.define('float_key', _FLOAT_KEY)}({element})"
        if not self.marks:
            return f"(int32_t){element}"
        marked = " || ".join(f"x == {mark}" for mark in self.marks)
        text = f"TREEATTN_INLINE int32_t @key(int32_t x) {{ return {marked} ? INT32_MIN : x; }}"
        return f"{code.define('key', text)}({element})"

    def quick_key(self, code: Code, element: str, keys: np.ndarray) -> tuple[str, np.ndarray]:
        """A key that is only good for asking whether it is above `keys`, and those in its terms."""
        if self.kind == "float" and keys.min() >= 0:
            return f"{code.define('rough_key', _ROUGH_KEY)}({element})", keys + 0x7FFFFF
        return self.key(code, element), keys

    def steps(self, code: Code) -> str:
        """The function from a key and an exponent to the value in those steps, rounded down."""
        if self.of_floats:
            return code.define("float_steps", _FLOAT_STEPS)
        return code.define("whole_steps", _WHOLE_STEPS)

    def keys_of(self, numbers: np.ndarray, exactly: bool = False) -> np.ndarray:
        """The keys to compare with for `>`, or `exactly` for `==`."""
        if self.of_floats:
            sizes = np.abs(numbers.astype(np.float32)).view(np.int32).astype(np.int64)
            return np.where(numbers < 0, -sizes, sizes)
        whole = np.floor(numbers.astype(np.float64)).clip(-_BEYOND, _BEYOND)
        return np.where(exactly & (whole != numbers), _BEYOND, whole).astype(np.int64)

    def gathered(self, padded: bool) -> "Values":
        """An array of these values' keys."""
        return Values("int32_t", self.of_floats, self.may_miss or padded)


FLOATS = Values("float", of_floats=True, may_miss=True)
PASSED = Values("int32_t", of_floats=False, may_miss=False)
