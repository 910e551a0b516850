#include "engine/circuit.h"

#include <algorithm>
#include <numeric>

#include "format/bit_writer.h"

namespace treeattn {
namespace {

constexpr Literal kFalse{0, false}, kTrue{0, true};

// Neighbours under the same operator commute. Sorting them leaves fewer kinds of gate.
void sort_runs(std::vector<Link>& links) {
  links.back().is_and = links[links.size() - 2].is_and;
  for (auto run = links.begin(); run != links.end();) {
    const auto end =
        std::find_if(run, links.end(), [&](Link l) { return l.is_and != run->is_and; });
    std::partition(run, end, [](Link link) { return link.z.flip == link.is_and; });
    run = end;
  }
}

// Bisects the bounds. A number between two that are already settled shares their leading bits, so
// only the bits after those are compared, down to the bound's last set one.
struct Bisection {
  struct Edge {
    uint64_t bound;
    Literal reached;
  };

  Circuit& circuit;
  uint32_t first_mask;
  const std::vector<uint32_t>& bounds;
  std::vector<Literal> results;

  void settle(size_t begin, size_t end, Edge low, Edge high) {
    if (begin == end) return;
    const size_t middle = (begin + end) / 2;
    const uint32_t bound = bounds[middle];
    std::vector<Link> links;
    if (!(high.reached == kFalse)) links.push_back({high.reached, false});
    if (!(low.reached == kTrue)) links.push_back({low.reached, true});
    const int top = bit_length(low.bound ^ (high.bound - 1)) - 1;
    for (int bit = top; bit >= __builtin_ctz(bound); --bit) {
      links.push_back({{first_mask + bit, false}, (bound >> bit & 1) != 0});
    }
    const Edge edge = {bound, results[middle] = circuit.chain(links)};
    settle(begin, middle, low, edge);
    settle(middle + 1, end, edge, high);
  }
};

}  // namespace

Literal Circuit::add_gate(Gate gate) {
  gate.result = static_cast<uint32_t>(levels_.size());
  gates_.push_back(gate);
  levels_.push_back(0);
  return {gate.result, false};
}

// `z OR rest` is the complement of `NOT z AND NOT rest`, so each step is an AND of two literals.
Literal Circuit::chain(std::vector<Link> links) {
  // A sliced bit is copied even when it stands alone, since the next phase overwrites it.
  if (links.size() == 1 && links[0].z.mask >= kFirstFree) return links[0].z;
  if (links.size() == 1) links.push_back(links[0]);
  sort_runs(links);
  Literal result = links.back().z;
  for (auto link = links.rbegin() + 1; link != links.rend();) {
    Gate gate{0, 1, {result.mask}, 0};
    uint32_t digit = 1;
    for (; link != links.rend() && gate.n_inputs < 4; ++link, digit *= 4) {
      const uint32_t step = 2 * (result.flip == link->is_and) + (link->z.flip == link->is_and);
      gate.kind += digit * step;
      gate.inputs[gate.n_inputs++] = link->z.mask;
      result.flip = (step == kOr) == link->is_and;
    }
    gate.kind += digit;
    result.mask = add_gate(gate).mask;
  }
  return result;
}

Literal Circuit::select(Literal which, Literal if_set, Literal if_clear) {
  if (if_set == if_clear) return if_set;
  if (which.flip) std::swap(if_set, if_clear);
  const uint32_t kind = if_set.flip == if_clear.flip ? kSelect : kSelectNot;
  return add_gate({kind, 3, {which.mask, if_set.mask, if_clear.mask}, 0}) ^ if_set.flip;
}

void Circuit::index(const std::array<uint32_t, 4>& masks, uint32_t target) {
  gates_.push_back({kIndex, 4, masks, target});
}

std::vector<Literal> Circuit::at_least(uint32_t first_mask, uint32_t width,
                                       const std::vector<uint32_t>& bounds) {
  Bisection bisection{*this, first_mask, bounds, std::vector<Literal>(bounds.size())};
  bisection.settle(0, bounds.size(), {0, kTrue}, {uint64_t{1} << width, kFalse});
  return bisection.results;
}

uint32_t Circuit::sliced_bytes_read() const {
  uint32_t bytes = 0;
  for (size_t g = n_batched_; g < gates_.size(); ++g) {
    for (const uint32_t mask : gates_[g].inputs) {
      if (mask >= kFirstSliced && mask < kFirstFree) bytes |= 1u << (mask - kFirstSliced) / 8;
    }
  }
  return bytes;
}

// A gate's level is one more than those of its inputs that are new too.
uint32_t Circuit::batch_gates() {
  const auto level = [this](const Gate& gate) {
    uint32_t highest = 0;
    for (const uint32_t mask : gate.inputs) highest = std::max(highest, levels_[mask]);
    return gate.kind == kIndex ? UINT32_MAX : highest + 1;
  };
  const auto first = gates_.begin() + n_batched_, last = gates_.end();
  const size_t earlier = batches.size();
  for (auto gate = first; gate != last; ++gate) {
    if (gate->kind != kIndex) levels_[gate->result] = level(*gate);
  }
  std::stable_sort(first, last, [&](const Gate& a, const Gate& b) {
    return std::make_pair(level(a), a.kind) < std::make_pair(level(b), b.kind);
  });
  for (auto gate = first; gate != last; ++gate) {
    if (gate == first || gate->kind != batches.back().kind) batches.push_back({gate->kind, 0});
    ++batches.back().n_gates;
    if (gate->kind != kIndex) levels_[gate->result] = 0;
  }
  n_batched_ = gates_.size();
  return static_cast<uint32_t>(batches.size() - earlier);
}

uint32_t Circuit::place_masks() {
  std::vector<uint32_t> readers(levels_.size()), place(levels_.size()), vacant;
  for (const Gate& gate : gates_) {
    for (uint32_t i = 0; i < gate.n_inputs; ++i) ++readers[gate.inputs[i]];
  }
  std::iota(place.begin(), place.begin() + kFirstFree, 0);
  uint32_t n_places = kFirstFree;
  for (const Gate& gate : gates_) {
    for (uint32_t i = 0; i < gate.n_inputs; ++i) {
      const uint32_t mask = gate.inputs[i];
      operands.push_back(place[mask] * kMaskBytes);
      if (--readers[mask] == 0 && mask >= kFirstFree) vacant.push_back(place[mask]);
    }
    if (gate.kind != kIndex) {
      if (vacant.empty()) vacant.push_back(n_places++);
      place[gate.result] = vacant.back();
      vacant.pop_back();
    }
    operands.push_back(gate.kind == kIndex ? gate.result : place[gate.result] * kMaskBytes);
  }
  gates_ = {};
  return n_places;
}

}  // namespace treeattn
