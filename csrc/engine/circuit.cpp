#include "engine/circuit.h"

#include "engine/bit_writer.h"

namespace treeattn {
namespace {

constexpr Literal kFalse{0, false}, kTrue{0, true};

uint32_t n_terms(Gate gate) {
  return gate.kind == Gate::kIndex ? 4 : gate.kind == Gate::kSelect ? 3 : gate.kind;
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

Literal Circuit::add_gate(uint32_t kind) {
  gates.push_back({n_masks_, kind});
  return {n_masks_++, false};
}

void Circuit::add_term(Literal z, bool flip_result) {
  terms.push_back({z.mask, z.flip ? ~0u : 0u, flip_result ? ~0u : 0u});
}

// `z OR rest` is computed as the complement of `NOT z AND NOT rest`.
Literal Circuit::chain(const std::vector<Link>& links) {
  // A sliced bit is copied even when it stands alone, since the next stage overwrites it.
  if (links.size() == 1 && links[0].z.mask >= kFirstFree) return links[0].z;
  add_term(links.back().z);
  bool complemented = false;
  for (auto link = links.rbegin() + 1; link != links.rend(); ++link) {
    add_term(link->z ^ !link->is_and, complemented == link->is_and);
    complemented = !link->is_and;
  }
  return add_gate(static_cast<uint32_t>(links.size())) ^ complemented;
}

Literal Circuit::select(Literal which, Literal if_set, Literal if_clear) {
  if (if_set == if_clear) return if_set;
  for (const Literal z : {which, if_set, if_clear}) add_term(z);
  return add_gate(Gate::kSelect);
}

void Circuit::index(const Literal (&bits)[4], uint32_t target) {
  for (const Literal z : bits) add_term(z);
  gates.push_back({target, Gate::kIndex});
}

std::vector<Literal> Circuit::at_least(uint32_t first_mask, uint32_t width,
                                       const std::vector<uint32_t>& bounds) {
  Bisection bisection{*this, first_mask, bounds, std::vector<Literal>(bounds.size())};
  bisection.settle(0, bounds.size(), {0, kTrue}, {uint64_t{1} << width, kFalse});
  return bisection.results;
}

uint32_t Circuit::place_masks() {
  std::vector<uint32_t> readers(n_masks_), place(n_masks_), vacant;
  for (const Term& term : terms) ++readers[term.offset];
  for (uint32_t mask = 0; mask < kFirstFree; ++mask) place[mask] = mask;
  uint32_t n_places = kFirstFree;
  Term* term = terms.data();
  for (Gate& gate : gates) {
    for (const Term* end = term + n_terms(gate); term != end; ++term) {
      const uint32_t mask = term->offset;
      term->offset = place[mask] * kMaskBytes;
      if (--readers[mask] == 0 && mask >= kFirstFree) vacant.push_back(place[mask]);
    }
    if (gate.kind == Gate::kIndex) continue;
    if (vacant.empty()) vacant.push_back(n_places++);
    place[gate.target] = vacant.back();
    gate.target = vacant.back() * kMaskBytes;
    vacant.pop_back();
  }
  return n_places;
}

}  // namespace treeattn
