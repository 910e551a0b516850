// The layout of a memo: a stamp, then for each group its selections and, where they are cheaper to
// store than to recompute, the truth of its slots in each tile.
#pragma once

#include <array>

#include "kernels/cpu/tiling.h"

namespace treeattn::cpu {
namespace {

class SavedForBackward {
 public:
  SavedForBackward(const Problem<Real>& p, const Tiling& tiling, const Memo& memo)
      : p_(p),
        tiling_(tiling),
        per_selection_(tiling.largest.slot_vectors * Plane::stride_of(p.inputs)),
        per_truth_(tiling.largest.slot_vectors * Plane::stride_of(tiling.tile_rows)) {
    if (bytes() > max_bytes(tiling.select_cost())) per_truth_ = 0;
    if (bytes() > kMaxBytes || p.input == Input::branches || p.shortlist) return;
    // The threads or the instruction set may have changed since the forward pass.
    const Stamp stamp{kLanes, tiling.tile_rows, tiling.largest.trees, tiling.tree_parts};
    char* data = static_cast<char*>(memo.allocate ? memo.allocate(bytes()) : memo.data);
    if (!data || reinterpret_cast<uintptr_t>(data) % 64 != 0) return;
    if (memo.allocate) {
      ask_for_large_pages(data, bytes());
      std::memcpy(data, &stamp, sizeof stamp);
    } else if (memo.bytes != bytes() || std::memcmp(data, &stamp, sizeof stamp) != 0) {
      return;
    }
    data_ = reinterpret_cast<Vec*>(data + sizeof stamp);
  }

  // Each is empty if it is not kept.
  Plane selection(const Group& group) const {
    return data_ ? Plane(group.slot_vectors, p_.inputs, start(group)) : Plane();
  }

  Plane truth(const Group& group, const Tile& tile) const {
    if (!data_ || !per_truth_) return {};
    return {group.slot_vectors, tiling_.tile_rows,
            start(group) + per_selection_ + tile.index * per_truth_};
  }

 private:
  using Stamp = std::array<int64_t, 8>;
  static constexpr int64_t kMaxBytes = 256 << 20;

  // Storing a vector costs a few lookups, and in fresh pages dozens.
  static int64_t max_bytes(double select_cost) {
    return select_cost < 4 ? 0 : select_cost < 64 ? kReusedBytes : kMaxBytes;
  }

  int64_t per_group() const { return per_selection_ + tiling_.tiles * per_truth_; }
  int64_t bytes() const {
    return sizeof(Stamp) + tiling_.tree_parts * tiling_.groups_per_part * per_group() * sizeof(Vec);
  }
  Vec* start(const Group& group) const { return data_ + group.index * per_group(); }

  const Problem<Real>& p_;
  const Tiling& tiling_;
  int64_t per_selection_, per_truth_;  // vectors
  Vec* data_ = nullptr;
};

}  // namespace
}  // namespace treeattn::cpu
