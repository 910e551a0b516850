// Gives one thread the caller's rows as float32, row by row, a few at a time.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "format/forest.h"
#include "treeattn/engine.h"

namespace treeattn {

// The neighbouring columns from `begin` up to `end`.
struct Span {
  uint32_t begin, end;
};

// Spans that cover all the columns that a forest reads.
std::vector<Span> spans_read(const Forest& forest);

class RowReader {
 public:
  RowReader(const Rows& rows, size_t n_columns, const std::vector<Span>& spans)
      : rows_(rows), n_columns_(n_columns), spans_(spans) {}

  // Points at `count` rows from `first` on, each readable for `overhang` floats past its end, until
  // the next call. They are the caller's own where possible; a copy has only the spans filled in.
  void read(size_t first, size_t count, size_t overhang, const float** pointers);

  // The memory that is worth fetching into the cache while these rows are worked on.
  std::pair<const char*, const char*> upcoming(size_t first, size_t count) const;

 private:
  Rows rows_;
  size_t n_columns_;
  const std::vector<Span>& spans_;
  std::vector<float> copy_;
};

}  // namespace treeattn
