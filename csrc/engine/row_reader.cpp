#include "engine/row_reader.h"

#include <algorithm>
#include <cstring>

namespace treeattn {
namespace {

constexpr uint32_t kWidestGap = 8;  // copying this many unread columns is cheaper than skipping
constexpr size_t kFurthestAhead = 128 << 10;  // bytes
constexpr ptrdiff_t kSide = 4;

template <typename T>
void copy_tile(const T* in, ptrdiff_t column_step, float* out, ptrdiff_t width) {
  typedef T Values __attribute__((vector_size(kSide * sizeof(T))));
  typedef float Floats __attribute__((vector_size(kSide * sizeof(float))));
  Floats v[kSide];
  for (ptrdiff_t c = 0; c < kSide; ++c) {
    Values values;
    std::memcpy(&values, in + c * column_step, sizeof values);
    v[c] = __builtin_convertvector(values, Floats);
  }
  for (int round = 0; round < 2; ++round) {
    const Floats a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = Floats{a[0], c[0], a[1], c[1]};
    v[1] = Floats{a[2], c[2], a[3], c[3]};
    v[2] = Floats{b[0], d[0], b[1], d[1]};
    v[3] = Floats{b[2], d[2], b[3], d[3]};
  }
  for (ptrdiff_t r = 0; r < kSide; ++r) std::memcpy(out + r * width, &v[r], sizeof v[r]);
}

// `out` has rows of `width` floats.
template <typename T>
void copy_spans(const T* in, Rows rows, const std::vector<Span>& spans, float* out,
                ptrdiff_t width) {
  const ptrdiff_t count = rows.count, down = rows.row_step, across = rows.column_step;
  const bool by_column = down == 1 && across != 1 && width >= kSide;
  const ptrdiff_t tiled = by_column ? count / kSide * kSide : 0;
  for (size_t s = 0; tiled != 0 && s < spans.size(); ++s) {
    for (ptrdiff_t next = spans[s].begin; next < spans[s].end; next += kSide) {
      const ptrdiff_t c = std::min(next, width - kSide);
      for (ptrdiff_t r = 0; r < tiled; r += kSide) {
        copy_tile(in + r + c * across, across, out + r * width + c, width);
      }
    }
  }
  const bool dense = spans.size() == 1 && spans[0].end - spans[0].begin + kWidestGap >= width;
  if (across == 1 && down == width && dense) {
    std::copy_n(in, count * width, out);
    return;
  }
  for (ptrdiff_t r = tiled; r < count; ++r) {
    for (const auto [begin, end] : spans) {
      const T* row = in + r * down;
      for (ptrdiff_t c = begin; c < end; ++c) out[r * width + c] = row[c * across];
    }
  }
}

}  // namespace

std::vector<Span> spans_read(const Forest& forest) {
  std::vector<uint32_t> columns(forest.projection.columns.begin(), forest.projection.columns.end());
  for (const Forest::Test& test : forest.conditions) {
    if (test.kind != kProjected) columns.push_back(test.feature);
  }
  std::sort(columns.begin(), columns.end());
  std::vector<Span> spans;
  for (const uint32_t column : columns) {
    if (spans.empty() || column > spans.back().end + kWidestGap) spans.push_back({column, 0});
    spans.back().end = column + 1;
  }
  return spans;
}

// A block of narrow rows fetches the next block. Wide rows would not stay in the cache for so long.
std::pair<const char*, const char*> RowReader::upcoming(size_t first, size_t count) const {
  const auto width = static_cast<ptrdiff_t>(n_columns_);
  if (rows_.column_step != 1 || rows_.row_step != width || width == 0) return {};
  size_t read = 0;
  for (const Span span : spans_) read += span.end - span.begin + kWidestGap;
  if (2 * read < n_columns_) return {};
  return std::visit(
      [&](auto data) {
        const size_t lead = std::min(count, kFurthestAhead / (width * sizeof *data) + 1);
        const auto row = [&](size_t r) {
          return reinterpret_cast<const char*>(data + std::min(r, rows_.count) * width);
        };
        return std::pair(row(first + lead), row(first + lead + count));
      },
      rows_.data);
}

void RowReader::read(size_t first, size_t count, size_t overhang, const float** pointers) {
  const ptrdiff_t step = rows_.row_step;
  size_t direct = 0;
  const auto floats = std::get_if<const float*>(&rows_.data);
  if (floats != nullptr && rows_.column_step == 1 && step > 0) {
    const size_t remaining = rows_.count - first, last_rows = (overhang + step - 1) / step;
    direct = std::min(count, remaining - std::min(remaining, last_rows));
    const float* row = *floats + first * step;
    for (size_t r = 0; r < direct; ++r) pointers[r] = row + r * step;
  }
  if (direct == count) return;
  Rows rest = rows_;
  rest.count = count - direct;
  copy_.resize(std::max(copy_.size(), rest.count * n_columns_ + overhang));
  const auto start = static_cast<ptrdiff_t>(first + direct) * step;
  std::visit([&](auto data) { copy_spans(data + start, rest, spans_, copy_.data(), n_columns_); },
             rows_.data);
  for (size_t r = 0; r < rest.count; ++r) pointers[direct + r] = copy_.data() + r * n_columns_;
}

}  // namespace treeattn
