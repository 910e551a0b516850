// Builds the gates of a Program.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/program.h"

namespace treeattn {

// A mask or its complement. The default is the mask that is all clear.
struct Literal {
  uint32_t mask = 0;
  bool flip = false;

  Literal operator~() const { return {mask, !flip}; }
  Literal operator^(bool negate) const { return {mask, flip != negate}; }
  bool operator==(Literal other) const { return mask == other.mask && flip == other.flip; }
};

// One step of the chain z_0 op (z_1 op (... z_n)). The last step's `op` is not used.
struct Link {
  Literal z;
  bool is_and;
};

class Circuit {
 public:
  std::vector<Gate> gates;
  std::vector<Term> terms;

  Literal chain(const std::vector<Link>& links);
  Literal select(Literal which, Literal if_set, Literal if_clear);
  void index(const Literal (&bits)[4], uint32_t target);

  // For each of the ascending, distinct `bounds`, whether the unsigned number whose bit b is the
  // mask `first_mask + b` is at least that.
  std::vector<Literal> at_least(uint32_t first_mask, uint32_t width,
                                const std::vector<uint32_t>& bounds);

  // Gives each result a place, reusing those that are no longer read. Returns how many there are.
  uint32_t place_masks();

 private:
  Literal add_gate(uint32_t kind);
  void add_term(Literal z, bool flip_result = false);

  uint32_t n_masks_ = kFirstFree;
};

}  // namespace treeattn
