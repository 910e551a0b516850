// Runs a Program on one block of rows. Compiled once for each instruction set, TREEATTN_ISA.
//
// A vector of a mask covers eight groups of kWidth rows. Bit g of byte j is in group g, and is the
// row j % 4 * kWords + j / 4 of that group, so that widening bytes to words restores the order.
#include "engine/block_projection.h"
#include "engine/program.h"
#include "simd/bytes.h"

namespace treeattn {
namespace {

constexpr size_t kParts = kMaskBytes / kWidth;  // vectors in a mask

// Transposes the kCount x kCount bit matrices that the vectors' bytes or nibbles form.
template <size_t kCount>
TREEATTN_INLINE void transpose_bits(Words (&v)[kCount]) {
  TREEATTN_UNROLL
  for (size_t step = 1; step < kCount; step *= 2) {
    const uint32_t low = step == 1 ? 0x55555555 : step == 2 ? 0x33333333 : 0x0f0f0f0f;
    TREEATTN_UNROLL
    for (size_t i = 0; i < kCount; ++i) {
      if (i & step) continue;
      const Words change = ((v[i] >> step) ^ v[i + step]) & low;
      v[i + step] ^= change;
      v[i] ^= change << step;
    }
  }
}

TREEATTN_INLINE Words key_of(Words bits) {
  const Words key = Ints(bits) < 0 ? bits : 0x80000000u - bits;
  return key | Words(Floats(bits) != Floats(bits));
}

constexpr size_t kAtOnce = kWidth / 16 * 2;  // rows whose verdicts stay in registers

void compare_rows(const Program& program, const Block& block, size_t row, Lookahead& ahead) {
  constexpr size_t kVectors = kWindow / kWords;
  const Comparison *next = program.comparisons, *end = next + program.n_comparisons;
  for (size_t word = 0; next != end; word += kWindow) {
    Words verdicts[kAtOnce][kVectors] = {};
    for (uint32_t bit = 1; bit != 0 && next != end; bit <<= 1, ++next) {
      ahead.fetch(kAtOnce * kWindow * sizeof(float));
      TREEATTN_UNROLL
      for (size_t i = 0; i < kVectors * kAtOnce; ++i) {
        const size_t r = i % kAtOnce, lane = i / kAtOnce * kWords;
        const Words key = key_of(load<Words>(block.rows[row + r] + next->first_column + lane));
        const Ints fails =
            Ints(key - load<Words>(next->low + lane)) > load<Ints>(next->span + lane);
        verdicts[r][i / kAtOnce] |= Words(fails) & bit;
      }
    }
    TREEATTN_UNROLL
    for (size_t i = 0; i < kVectors * kAtOnce; ++i) {
      const size_t r = i % kAtOnce, lane = i / kAtOnce * kWords;
      store(block.verdicts + (row + r) * program.n_verdicts + word + lane,
            verdicts[r][i / kAtOnce]);
    }
  }
}

// Writes byte b of a group's four keys to out[b][group].
template <typename Row, typename Key>
TREEATTN_INLINE void split_keys(Row row, Key key, Bytes (*out)[8], size_t group) {
  Bytes v[16];
  TREEATTN_UNROLL
  for (size_t j = 0; j < 16; ++j) {
    const auto address = [&](size_t lane) { return row(j % 4 * kWords + 4 * lane + j / 4); };
    v[j] = Bytes(key(load_lanes(address)));
  }
  transpose_lanes(v);
  TREEATTN_UNROLL
  for (size_t j = 0; j < 16; ++j) out[j][group] = v[j];
}

void slice(const Phase& phase, size_t n_verdicts, const Block& block, Lookahead& ahead) {
  for (size_t part = 0; phase.source != Phase::kNone && part < kParts; ++part) {
    Bytes keys[16][8];
    for (size_t group = 0; phase.source == Phase::kColumns && group < 8; ++group) {
      ahead.fetch(kWidth * kQuad * sizeof(float));
      const float* const* rows = block.rows + (8 * part + group) * kWidth;
      split_keys([&](size_t r) { return rows[r] + phase.first; },
                 [](Words bits) { return key_of(bits); }, keys, group);
    }
    for (size_t group = 0; phase.source == Phase::kCompared && group < 8; ++group) {
      const uint32_t* first = block.verdicts + (8 * part + group) * kWidth * n_verdicts;
      split_keys([&](size_t r) { return first + r * n_verdicts + phase.first; },
                 [](Words bits) { return bits; }, keys, group);
    }
    for (uint32_t rest = phase.needed_bytes; rest != 0; rest &= rest - 1) {
      const size_t byte = __builtin_ctz(rest);
      const uint8_t* in =
          phase.source != Phase::kProjected
              ? reinterpret_cast<const uint8_t*>(keys[byte])
              : block.planes + (phase.first + byte) * kBlockRows + part * 8 * kWidth;
      Words v[8];
      for (size_t i = 0; i < 8; ++i) v[i] = load<Words>(in + i * kWidth);
      transpose_bits(v);
      uint8_t* out = block.masks + (kFirstSliced + 8 * byte) * kMaskBytes + part * kWidth;
      for (size_t bit = 0; bit < 8; ++bit) store(out + bit * kMaskBytes, v[bit]);
    }
  }
}

template <uint32_t kSteps>
TREEATTN_INLINE Words chain(Words x, const Words* rest) {
  if constexpr (kSteps == 1) {
    return x;
  } else {
    const Words y = *rest;
    constexpr uint32_t kStep = kSteps % 4;
    x = kStep == kAnd ? x & y : kStep == kAndNot ? x & ~y : kStep == kNotAnd ? ~x & y : x | y;
    return chain<kSteps / 4>(x, rest + 1);
  }
}

// Returns the operands that follow.
template <uint32_t kKind>
TREEATTN_INLINE const uint32_t* run_batch(size_t n_gates, const uint32_t* operands, uint8_t* masks,
                                          uint8_t* indices) {
  constexpr size_t kInputs = kKind == kIndex || kKind >= 64 ? 4 : kKind < 4 || kKind >= 16 ? 3 : 2;
  do {
    const uint8_t* inputs[kInputs];
    for (size_t i = 0; i < kInputs; ++i) inputs[i] = masks + *operands++;
    uint8_t* out = (kKind == kIndex ? indices : masks) + *operands++;
    for (size_t part = 0; part < kParts; ++part) {
      Words v[kInputs];
      for (size_t i = 0; i < kInputs; ++i) v[i] = load<Words>(inputs[i] + part * kWidth);
      if constexpr (kKind == kIndex) {
        transpose_bits(v);
        for (size_t g = 0; g < 8; ++g) {
          store(out + (8 * part + g) * kWidth, v[g % 4] >> (g & 4) & 0x0f0f0f0f);
        }
      } else if constexpr (kKind < kIndex) {
        store(out + part * kWidth, (v[0] & v[1]) | (~v[0] & (kKind == kSelect ? v[2] : ~v[2])));
      } else {
        store(out + part * kWidth, chain<kKind>(v[0], v + 1));
      }
    }
  } while (--n_gates != 0);
  return operands;
}

constexpr bool is_kind(uint32_t kind) {
  return kind <= kIndex || kind / 4 == 1 || kind / 16 == 1 || kind / 64 == 1;
}

// The compiler turns the comparisons into one jump table.
template <size_t... kKinds>
const uint32_t* run_batches(const Batch* batch, size_t count, const uint32_t* operands,
                            uint8_t* masks, uint8_t* indices, std::index_sequence<kKinds...>) {
  for (const Batch* end = batch + count; batch != end; ++batch) {
    const auto [kind, n_gates] = *batch;
    (void)((is_kind(kKinds) && kind == kKinds &&
            (operands = run_batch<is_kind(kKinds) ? kKinds : 0>(n_gates, operands, masks, indices),
             true)) ||
           ...);
  }
  return operands;
}

constexpr size_t kGroups = 4;  // of rows, whose sums stay in registers

struct Lookups {
  const Section* section;
  const ByteSum* run;
  const uint32_t* offset;
  const uint8_t* table;
};

// Adds the next section to one output's scores of kGroups groups. Bytes are summed in 16-bit
// pairs, and the odd ones again alone, which tells the two apart afterwards.
TREEATTN_INLINE void add_section(Lookups& next, const uint8_t* indices, int32_t* scores) {
  const Section section = *next.section++;
  Halves both[kGroups] = {}, odd[kGroups] = {};
  for (const ByteSum* last = next.run + section.n_runs; next.run != last; ++next.run) {
    Bytes sums[kGroups] = {};
    const uint32_t* end = next.offset + next.run->n_lookups;
    do {
      for (size_t g = 0; g < kGroups; ++g) {
        sums[g] += lookup(next.table, load<Bytes>(indices + *next.offset + g * kWidth));
      }
      next.table += 16;
    } while (++next.offset != end);
    const Halves factor = Halves(Words{} + next.run->factor);
    for (size_t g = 0; g < kGroups; ++g) {
      both[g] += Halves(sums[g]) * factor;
      odd[g] += (Halves(sums[g]) >> 8) * factor;
    }
  }
  for (size_t g = 0; g < kGroups; ++g) {
    const Words pairs[2] = {Words(both[g] - (odd[g] << 8)), Words(odd[g])};
    TREEATTN_UNROLL
    for (size_t j = 0; j < 4; ++j) {
      int32_t* at = scores + g * kWidth + j * kWords;
      const Words sum = j < 2 ? pairs[j] & 0xffff : pairs[j - 2] >> 16;
      store(at, load<Words>(at) + (sum << section.shift));
    }
  }
}

// Returns the lookups that follow.
Lookups add_leaves(const Phase& phase, Lookups first, const Block& block) {
  const uint8_t* table = first.table;
  for (size_t row = 0; phase.n_sections != 0 && row < kBlockRows; row += kGroups * kWidth) {
    table = first.table;
    for (size_t v = phase.first_output; v < phase.first_output + phase.n_outputs; ++v) {
      Lookups next = {first.section, first.run, first.offset, table};
      for (size_t section = 0; section < phase.n_sections; ++section) {
        add_section(next, block.indices + row, block.scores + v * kBlockRows + row);
      }
      table = next.table;
    }
  }
  return {first.section + phase.n_sections, first.run + phase.n_runs,
          first.offset + phase.n_lookups, table};
}

// The vector form of Model::best_class.
void pick_classes(const int32_t* scores, int32_t n_outputs, int32_t* classes) {
  for (size_t row = 0; row < kBlockRows; row += kGroups * kWords) {
    Ints highest[kGroups], best[kGroups];
    for (size_t g = 0; g < kGroups; ++g) {
      highest[g] = load<Ints>(scores + row + g * kWords);
      best[g] = n_outputs == 1 ? -(highest[g] > 0) : Ints{};
    }
    for (int32_t v = 1; v < n_outputs; ++v) {
      for (size_t g = 0; g < kGroups; ++g) {
        const Ints score = load<Ints>(scores + v * kBlockRows + row + g * kWords);
        best[g] = score > highest[g] ? v : best[g];
        highest[g] = score > highest[g] ? score : highest[g];
      }
    }
    for (size_t g = 0; g < kGroups; ++g) store(classes + row + g * kWords, best[g]);
  }
}

}  // namespace

void TREEATTN_ISA::run_block(const Program& program, const Block& block) {
  for (size_t v = 0; v < program.n_outputs; ++v) {
    const Ints bias = Ints{} + program.bias[v];
    int32_t* scores = block.scores + v * kBlockRows;
    for (size_t row = 0; row < kBlockRows; row += kWords) store(scores + row, bias);
  }
  for (size_t at = 0; at < kMaskBytes; at += kWidth) store(block.masks + at, Words{});
  Lookahead ahead = {block.upcoming, block.upcoming_end};
  for (size_t row = 0; row < kBlockRows; row += kWidth) {
    if (program.projection.n_tiles != 0) project_group(program.projection, block, row, ahead);
    for (size_t r = row; program.n_comparisons != 0 && r < row + kWidth; r += kAtOnce) {
      compare_rows(program, block, r, ahead);
    }
  }

  const Batch* batches = program.batches;
  const uint32_t* operands = program.operands;
  Lookups lookups = {program.sections, program.runs, program.lookups, program.tables};
  for (size_t s = 0; s < program.n_phases; ++s) {
    const Phase phase = program.phases[s];
    slice(phase, program.n_verdicts, block, ahead);
    operands = run_batches(batches, phase.n_batches, operands, block.masks, block.indices,
                           std::make_index_sequence<kGateKinds>());
    batches += phase.n_batches;
    lookups = add_leaves(phase, lookups, block);
  }
  if (block.classes != nullptr) pick_classes(block.scores, program.n_outputs, block.classes);
}

}  // namespace treeattn
