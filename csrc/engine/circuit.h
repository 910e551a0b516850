// Builds the gates of a Program.
#pragma once

#include <array>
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
  std::vector<Batch> batches;
  std::vector<uint32_t> operands;  // filled by place_masks

  Literal chain(std::vector<Link> links);
  Literal select(Literal which, Literal if_set, Literal if_clear);
  void index(const std::array<uint32_t, 4>& masks, uint32_t target);

  // For each of the ascending, distinct `bounds`, whether the unsigned number whose bit b is the
  // mask `first_mask + b` is at least that.
  std::vector<Literal> at_least(uint32_t first_mask, uint32_t width,
                                const std::vector<uint32_t>& bounds);

  // A bit for each eight sliced masks, set if a gate that is not yet in a batch reads one of them.
  uint32_t sliced_bytes_read() const;

  // Orders the new gates into batches, and returns how many that added.
  uint32_t batch_gates();

  // Gives each result a place, reusing those that are no longer read. Returns how many there are.
  uint32_t place_masks();

 private:
  struct Gate {
    uint32_t kind, n_inputs;
    std::array<uint32_t, 4> inputs;
    uint32_t result;
  };

  Literal add_gate(Gate gate);

  std::vector<Gate> gates_;
  std::vector<uint32_t> levels_ = std::vector<uint32_t>(kFirstFree);  // one for each mask
  size_t n_batched_ = 0;
};

}  // namespace treeattn
