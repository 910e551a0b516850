// The block kernel's projection. It takes a group of kWidth rows at a time, with rows in the lanes.
//
// A group is four quarters of kWords rows. Of the two vectors that hold 16 bits for each row,
// vector h has quarter h in the low halves of its words and quarter h + 2 in the high ones.
#pragma once

#include "engine/program.h"
#include "simd/bytes.h"

namespace treeattn {
namespace {

// The vector form of `quantize` in model.h, before the offset is taken off. The rounding is checked
// against x itself, since the product may have underflowed.
TREEATTN_INLINE Words quantize(Floats x, const ProjectedColumn& input) {
  const Ints reach = Ints{} + load<int32_t>(&input.reach);
  const Ints capped = min(Ints(x * input.scale), reach);
  Ints level = __builtin_convertvector(Floats(min(Words(capped), Words(reach) | 1u << 31)), Ints);
  level += __builtin_convertvector(level, Floats) * input.step > x;
  level = clamp(level, Ints{} + input.low, Ints{} + input.high);
  return Words(x != x ? input.fill : level);
}

// Writes levels[pair][h], whose halves each hold a row's two levels.
void quantize_group(const ProjectionProgram& p, const float* const* rows, Words (*levels)[2],
                    Lookahead& ahead) {
  for (const Quad* quad = p.quads; quad != p.quads + p.n_quads; ++quad, levels += 2) {
    for (size_t h = 0; h < 2; ++h) {
      ahead.fetch(2 * kWidth * sizeof(float));
      Words low[kQuad], high[kQuad];
      load_columns(rows + h * kWords, quad->first_column, low);
      load_columns(rows + (h + 2) * kWords, quad->first_column, high);
      TREEATTN_UNROLL
      for (size_t pair = 0; pair < 2; ++pair) {
        if (pair == quad->n_pairs) break;
        Words bytes = Words{} + quad->centres[pair];
        TREEATTN_UNROLL
        for (size_t i = 0; i < 2; ++i) {
          const size_t c = 2 * pair + i;
          bytes += quantize(Floats(low[c]), quad->inputs[c]) << 8 * i;
          bytes += quantize(Floats(high[c]), quad->inputs[c]) << (8 * i + 16);
        }
        levels[pair][h] = bytes;
      }
    }
  }
}

struct Terms {
  const Stretch* stretch;
  const Term* term;
};

TREEATTN_INLINE void sum_stretch(Terms& next, const Words (*levels)[2], Halves (&sums)[kTile][2]) {
  const Stretch& stretch = *next.stretch++;
  TREEATTN_UNROLL
  for (size_t j = 0; j < kTile; ++j) sums[j][0] = sums[j][1] = Halves(Words{} + stretch.start[j]);
  for (const Term* end = next.term + stretch.n_terms; next.term != end; ++next.term) {
    const Words* pair = levels[next.term->pair];
    TREEATTN_UNROLL
    for (size_t j = 0; j < kTile; ++j) {
      const Halves weights = Halves(Words{} + load<uint32_t>(next.term->weights[j]));
      sums[j][0] += multiply_pairs(Halves(pair[0]), weights);
      sums[j][1] += multiply_pairs(Halves(pair[1]), weights);
    }
  }
}

// `plane` is this group's part of the tile's first plane.
TREEATTN_INLINE void store_bytes(const Tile& tile, const Words (&fields)[kTile], uint8_t* plane) {
  if (tile.field_bits == 4) {
    store(plane, fields[0] | fields[1] << 4);
    store(plane + kBlockRows, fields[2] | fields[3] << 4);
    return;
  }
  TREEATTN_UNROLL
  for (size_t j = 0; j < kTile; ++j) store(plane + j * tile.field_bits / 8 * kBlockRows, fields[j]);
}

TREEATTN_INLINE void project_narrow(const Tile& tile, Terms& next, const Words (*levels)[2],
                                    uint8_t* plane) {
  Halves sums[kTile][2];
  sum_stretch(next, levels, sums);
  Words fields[kTile];
  TREEATTN_UNROLL
  for (size_t j = 0; j < kTile; ++j) {
    const Halves low = Halves(Ints{} + tile.low[j]), high = Halves(Ints{} + tile.high[j]);
    const auto field = [&](Halves sum) { return (clamp(sum, low, high) - low) >> tile.shift[j]; };
    fields[j] = Words(field(sums[j][0]) | field(sums[j][1]) << 8);
  }
  store_bytes(tile, fields, plane);
}

// For each quarter of the rows.
TREEATTN_INLINE void sum_tile(const Tile& tile, Terms& next, const Words (*levels)[2],
                              Words (&totals)[kTile][4]) {
  TREEATTN_UNROLL
  for (size_t i = 0; i < 4 * kTile; ++i) totals[i / 4][i % 4] = Words{} + tile.bias[i / 4];
  for (size_t s = 0; s < tile.n_stretches; ++s) {
    Halves sums[kTile][2];
    sum_stretch(next, levels, sums);
    TREEATTN_UNROLL
    for (size_t i = 0; i < 2 * kTile; ++i) {
      totals[i / 2][i % 2] += Words(sums[i / 2][i % 2]) & 0xffff;
      totals[i / 2][i % 2 + 2] += Words(sums[i / 2][i % 2]) >> 16;
    }
  }
}

TREEATTN_INLINE void project_wide(const Tile& tile, Terms& next, const Words (*levels)[2],
                                  uint8_t* plane) {
  Words totals[kTile][4];
  sum_tile(tile, next, levels, totals);
  for (size_t j = 0; j < kTile; ++j) {
    const Ints low = Ints{} + tile.low[j], high = Ints{} + tile.high[j];
    for (Words& total : totals[j]) {
      total = Words(clamp(Ints(total) >> tile.shift[j], low, high) - low);
    }
  }
  for (uint32_t bit = 0; bit < tile.field_bits; bit += 8) {
    Words fields[kTile] = {};
    TREEATTN_UNROLL
    for (size_t i = 0; i < 4 * kTile; ++i) {
      fields[i / 4] |= (totals[i / 4][i % 4] >> bit & 0xff) << i % 4 * 8;
    }
    store_bytes(tile, fields, plane + bit / 8 * kBlockRows);
  }
}

// The heights in the first planes take the place of the levels.
void add_ramps(const ProjectionProgram& p, Terms next, const Block& block, size_t row) {
  const auto pairs = reinterpret_cast<Words(*)[2]>(block.levels);
  for (size_t pair = 0; pair < p.n_ramp_tiles * kTile / 2; ++pair) {
    const uint8_t* plane = block.planes + 2 * pair * kBlockRows + row;
    const Words a = load<Words>(plane), b = load<Words>(plane + kBlockRows);
    pairs[pair][0] = (a & 0x00ff00ff) | (b << 8 & 0xff00ff00);
    pairs[pair][1] = (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00);
  }
  for (size_t first = 0; first < p.n_outputs; first += kTile) {
    Words totals[kTile][4];
    sum_tile(p.tiles[p.n_tiles + first / kTile], next, pairs, totals);
    TREEATTN_UNROLL
    for (size_t i = 0; i < 4 * kTile; ++i) {
      if (first + i / 4 >= p.n_outputs) break;
      int32_t* at = block.scores + (first + i / 4) * kBlockRows + row + i % 4 * kWords;
      store(at, load<Words>(at) + totals[i / 4][i % 4] * p.ramp_scale);
    }
  }
}

void project_group(const ProjectionProgram p, const Block& block, size_t row, Lookahead& ahead) {
  const auto levels = reinterpret_cast<Words(*)[2]>(block.levels);
  quantize_group(p, block.rows + row, levels, ahead);
  Terms next = {p.stretches, p.terms};
  uint8_t* plane = block.planes + row;
  for (const Tile* tile = p.tiles; tile != p.tiles + p.n_tiles; ++tile) {
    tile->narrow ? project_narrow(*tile, next, levels, plane)
                 : project_wide(*tile, next, levels, plane);
    plane += kTile * tile->field_bits / 8 * kBlockRows;
  }
  if (p.n_ramp_tiles != 0) add_ramps(p, next, block, row);
}

}  // namespace
}  // namespace treeattn
