#include "refine/boolean/rows.h"

#include <algorithm>
#include <array>

// The x86-64 baseline has no instruction that counts bits, so the loader picks a clone that does.
#if defined(__x86_64__) && defined(__GLIBC__)
#define TREEATTN_COUNTS_BITS __attribute__((target_clones("popcnt", "default")))
#else
#define TREEATTN_COUNTS_BITS
#endif

namespace treeattn::boolean {
namespace {

// counts[c] = the number of rows in both `mask` and column c, with `stride` between the counts.
TREEATTN_COUNTS_BITS void count_columns(const Word* columns, int n_columns, const Word* mask,
                                        int words, int* counts, int stride) {
  for (int c = 0; c < n_columns; ++c, columns += words, counts += stride) {
    int count = 0;
    for (int w = 0; w < words; ++w) count += __builtin_popcountll(columns[w] & mask[w]);
    *counts = count;
  }
}

// Packs the bits of a word that a mask selects into its low end. A bit moves down by the number
// of gaps below it, and stage s makes the moves whose distance has bit s set.
class Packer {
 public:
  explicit Packer(Word mask) : mask_(mask) {
    Word gaps = ~mask << 1;
    for (int s = 0; s < 6; ++s) {
      Word odd = gaps;
      for (int shift = 1; shift < 64; shift *= 2) odd ^= odd << shift;
      moves_[s] = odd & mask;
      mask = move(mask, s);
      gaps &= ~odd;
    }
  }

  Word operator()(Word bits) const {
    bits &= mask_;
    for (int s = 0; s < 6; ++s) bits = move(bits, s);
    return bits;
  }

 private:
  Word move(Word bits, int s) const { return (bits & ~moves_[s]) | (bits & moves_[s]) >> (1 << s); }

  Word mask_;
  std::array<Word, 6> moves_;
};

}  // namespace

TruthTable::TruthTable(int size, int n_inputs, int n_outputs)
    : size_(size),
      words_((size + 63) / 64),
      n_inputs_(n_inputs),
      n_planes_(2 * n_outputs),
      bits_(std::size_t(n_inputs_ + n_planes_) * words_) {}

Mask TruthTable::all() const {
  Mask mask(words_, ~Word{0});
  if (size_ % 64) mask.back() >>= 64 - size_ % 64;
  return mask;
}

Counts TruthTable::count(const Mask& mask) const {
  Counts counts(n_planes_);
  count_columns(plane(0), n_planes_, mask.data(), words_, counts.data(), 1);
  return counts;
}

void TruthTable::count_by_input(const Mask& mask, Counts& counts) const {
  counts.resize(std::size_t(n_inputs_) * n_planes_);
  Mask wanting(words_);
  for (int p = 0; p < n_planes_; ++p) {
    for (int w = 0; w < words_; ++w) wanting[w] = mask[w] & plane(p)[w];
    count_columns(input(0), n_inputs_, wanting.data(), words_, &counts[p], n_planes_);
  }
}

TruthTable TruthTable::unsettled(Mask mask) const {
  const Counts counts = count(mask);
  std::vector<int> planes;
  for (int p = 0; p < n_planes_; ++p) {
    if (counts[p] && counts[p ^ 1]) planes.push_back(p);
  }
  int size = 0;
  for (int w = 0; w < words_; ++w) {
    Word caring = 0;
    for (int p : planes) caring |= plane(p)[w];
    mask[w] &= caring;
    size += __builtin_popcountll(mask[w]);
  }

  TruthTable kept(size, n_inputs_, int(planes.size()) / 2);
  for (int w = 0, row = 0; w < words_; ++w) {
    if (!mask[w]) continue;
    const Packer pack(mask[w]);
    const int word = row / 64, shift = row % 64, taken = __builtin_popcountll(mask[w]);
    const auto append = [&](const Word* from, Word* to) {
      const Word bits = pack(from[w]);
      to[word] |= bits << shift;
      if (shift + taken > 64) to[word + 1] = bits >> (64 - shift);
    };
    for (int i = 0; i < n_inputs_; ++i) append(input(i), kept.input(i));
    for (int p = 0; p < kept.n_planes_; ++p) append(plane(planes[p]), kept.plane(p));
    row += taken;
  }
  return kept;
}

TruthTable TruthTable::with_blank_outputs(int n_outputs) const {
  TruthTable copy(size_, n_inputs_, n_outputs);
  std::copy(input(0), plane(0), copy.input(0));
  return copy;
}

std::int64_t minority(const Counts& counts) {
  std::int64_t wrong = 0;
  for (std::size_t p = 0; p < counts.size(); p += 2) wrong += std::min(counts[p], counts[p + 1]);
  return wrong;
}

}  // namespace treeattn::boolean
