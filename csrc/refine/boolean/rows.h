// Rows of a truth table, stored by column with 64 rows to a word.
#pragma once

#include <cstdint>
#include <vector>

namespace treeattn::boolean {

using Word = std::uint64_t;
using Mask = std::vector<Word>;  // a set of rows

// For each output j, how many rows of a set want it off (entry 2j) and on (entry 2j + 1).
using Counts = std::vector<int>;

class TruthTable {
 public:
  TruthTable(int size, int n_inputs, int n_outputs);

  int size() const { return size_; }
  int words() const { return words_; }
  int n_inputs() const { return n_inputs_; }
  int n_planes() const { return n_planes_; }

  // The rows where an input is set, and the rows behind an entry of Counts.
  const Word* input(int i) const { return bits_.data() + std::size_t(i) * words_; }
  const Word* plane(int p) const { return input(n_inputs_ + p); }
  Word* input(int i) { return bits_.data() + std::size_t(i) * words_; }
  Word* plane(int p) { return input(n_inputs_ + p); }

  Mask all() const;
  Counts count(const Mask& mask) const;

  // Counts the rows of `mask` where each input is set: [n_inputs, n_planes].
  void count_by_input(const Mask& mask, Counts& counts) const;

  // The rows of `mask`, packed together. Outputs on which they agree are left out, as are the rows
  // that care for no other output, since no split below can make either wrong.
  TruthTable unsettled(Mask mask) const;

  // The same inputs, with `n_outputs` outputs that no row cares for yet.
  TruthTable with_blank_outputs(int n_outputs) const;

 private:
  int size_, words_, n_inputs_, n_planes_;
  std::vector<Word> bits_;
};

inline bool has(const Word* rows, int row) { return rows[row / 64] >> (row % 64) & 1; }
inline void add(Word* rows, int row) { rows[row / 64] |= Word{1} << (row % 64); }

// The bits that one leaf gets wrong when it says what most of its rows want.
std::int64_t minority(const Counts& counts);

}  // namespace treeattn::boolean
