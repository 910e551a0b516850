// Compiled once for each instruction set, TREEATTN_ISA.
#include "engine/stage_kernel.h"

#include "simd/bytes.h"

namespace treeattn {
namespace {

// A product is at most 2^14 in size, so a float holds the sum of this many exactly.
constexpr size_t kExactTerms = 1024;

// `Lanes` is Ints for a vector of rows, and int32_t for a single row.
template <class Lanes>
TREEATTN_INLINE void put(const StageCall& call, uint32_t position, uint32_t channel, size_t row,
                         Lanes values) {
  int32_t* to = call.to + call.stage.target.index(position, channel) * call.length + row;
  store(to, call.stage.adds ? values + load<Lanes>(to) : values);
}

template <class Lanes>
TREEATTN_INLINE void put_sum(const StageCall& call, uint32_t position, size_t output, size_t row,
                             Lanes total) {
  const Linear& p = call.stage.linear;
  const Lanes sum = (total + p.bias[output]) >> p.shift[output];
  const Lanes below = p.activation == Activation::none   ? sum
                      : p.activation == Activation::relu ? Lanes{}
                                                         : -sum;
  put(call, position, output, row, sum < 0 ? below : sum);
}

// The vector form of `steps`, for values as the stage's source holds them, and then `finish`.
template <class Finish>
TREEATTN_INLINE Ints read_steps(const StageCall& call, Ints stored, int32_t exponent, int32_t fill,
                                Finish finish) {
  if (!call.stage.reads_input && exponent <= 0)
    return finish(stored >> (exponent < -31 ? 31 : -exponent));
  const Floats x =
      call.stage.reads_input ? Floats(stored) : __builtin_convertvector(stored, Floats);
  Ints whole;
  if (exponent >= -100 && exponent <= 100) {  // so that no step overflows or underflows
    const auto two_to = [](int32_t e)
                            TREEATTN_LAMBDA { return Floats(Ints{} + ((127 + e) << 23)); };
    const Floats scaled = x * two_to(exponent), reach = two_to(26);
    whole =
        __builtin_convertvector(scaled > -reach ? scaled < reach ? scaled : reach : -reach, Ints);
    whole += __builtin_convertvector(whole, Floats) * two_to(-exponent) > x;
  } else {
    int32_t lanes[kWords];
    store(lanes, x);
    for (int32_t& lane : lanes) lane = steps(lane, exponent);
    whole = load<Ints>(lanes);
  }
  return x != x ? fill : finish(whole);
}

// Of a Linear's input i.
TREEATTN_INLINE Floats levels_of(const StageCall& call, size_t i, Ints stored) {
  const Linear& p = call.stage.linear;
  const int32_t offset = p.offset[i], gain = p.gain[i];
  const auto clamped = [&](Ints whole) TREEATTN_LAMBDA {
    whole = clamp(whole - offset, Ints{} - 32767, Ints{} + 32767) * gain >> 8;
    return clamp(whole, Ints{} - 127, Ints{} + 127);
  };
  return __builtin_convertvector(read_steps(call, stored, p.exponent[i], p.fill[i], clamped),
                                 Floats);
}

// Of the filters' channel c.
TREEATTN_INLINE Floats samples_of(const StageCall& call, size_t c, Ints stored) {
  const Filters& filters = call.stage.filters;
  const auto clamped = [offset = filters.offset[c]](Ints whole) TREEATTN_LAMBDA {
    return clamp(whole - offset, Ints{} - 32768, Ints{} + 32767);
  };
  return Floats(read_steps(call, stored, filters.exponent[c], 0, clamped));
}

// What a Linear or filters read. Levels are floats, and samples the bits of integers.
struct Reader {
  const StageCall& call;
  const bool linear = call.stage.operation == Operation::linear;
  const size_t inputs = linear ? call.stage.linear.columns.size() : call.stage.source.channels;

  TREEATTN_INLINE uint32_t column(size_t i) const {
    return linear ? call.stage.linear.columns[i] : i;
  }
  TREEATTN_INLINE float padding(size_t i) const { return linear ? call.stage.linear.fill[i] : 0; }
  TREEATTN_INLINE Floats read(size_t i, Ints stored) const {
    return linear ? levels_of(call, i, stored) : samples_of(call, i, stored);
  }
};

// For one vector of rows: [places + 1, inputs], where the last place is the padding.
TREEATTN_INLINE void write_levels(const StageCall& call, size_t row) {
  const Reader reader{call};
  const Map map = call.stage.source;
  const size_t inputs = reader.inputs;
  const int32_t* from = static_cast<const int32_t*>(call.from) + row;
  for (size_t i = 0; i < inputs; ++i) {
    for (uint32_t place = 0; place < map.places(); ++place) {
      const Ints stored = load<Ints>(from + map.index(place, reader.column(i)) * call.length);
      store(call.levels + (place * inputs + i) * kWords, reader.read(i, stored));
    }
    store(call.levels + (map.places() * inputs + i) * kWords, Floats{} + reader.padding(i));
  }
}

// The same for a single row, with its places in the lanes.
TREEATTN_INLINE void write_row_levels(const StageCall& call) {
  const Reader reader{call};
  const Map map = call.stage.source;
  const size_t inputs = reader.inputs;
  for (size_t i = 0; i < inputs; ++i) {
    const int32_t* from = static_cast<const int32_t*>(call.from) + map.index(0, reader.column(i));
    for (size_t first = 0, step = map.index(1, 0); first < map.places(); first += kWords) {
      const size_t count = map.places() - first < kWords ? map.places() - first : kWords;
      Ints stored = Ints{} + load<int32_t>(from + first * step);
      for (size_t k = 1; k < count; ++k) stored[k] = load<int32_t>(from + (first + k) * step);
      const Floats levels = reader.read(i, stored);
      for (size_t k = 0; k < count; ++k)
        store(call.levels + (first + k) * inputs + i, Ints(levels)[k]);
    }
    call.levels[map.places() * inputs + i] = reader.padding(i);
  }
}

TREEATTN_INLINE const float* weights_from(const StageCall& call, size_t output, size_t terms) {
  return call.weights + output / kWeightTile * terms * kWeightTile + output % kWeightTile;
}

TREEATTN_INLINE void weigh(const StageCall& call, uint32_t position, size_t row) {
  const Linear& p = call.stage.linear;
  const size_t inputs = p.columns.size(), taps = call.window.taps();
  for (size_t first = 0; first < p.bias.size(); first += kSumsAtOnce) {
    const float* weights = weights_from(call, first, taps * inputs);
    Ints totals[kSumsAtOnce] = {};
    Floats sums[kSumsAtOnce] = {};
    const auto flush = [&]() TREEATTN_LAMBDA {
      TREEATTN_UNROLL
      for (size_t j = 0; j < kSumsAtOnce; ++j) {
        totals[j] += __builtin_convertvector(sums[j], Ints), sums[j] = Floats{};
      }
    };
    for (size_t tap = 0, terms = 0; tap < taps; ++tap) {
      const float* levels = call.levels + call.places[tap] * inputs * kWords;
      for (size_t i = 0; i < inputs; ++i, weights += kWeightTile) {
        const Floats level = load<Floats>(levels + i * kWords);
        TREEATTN_UNROLL
        for (size_t j = 0; j < kSumsAtOnce; ++j) sums[j] += level * weights[j];
        if (++terms % kExactTerms == 0) flush();
      }
    }
    flush();
    for (size_t j = 0; j < kSumsAtOnce && first + j < p.bias.size(); ++j) {
      put_sum(call, position, first + j, row, totals[j]);
    }
  }
}

// The same for a single row, with its outputs in the lanes.
TREEATTN_INLINE void weigh_row(const StageCall& call, uint32_t position) {
  constexpr size_t kChains = 4;  // of additions, which hide each other's latency
  const Linear& p = call.stage.linear;
  const size_t inputs = p.columns.size(), terms = call.window.taps() * inputs;
  float* window = call.levels + (call.stage.source.places() + size_t{1}) * inputs;
  for (size_t tap = 0; tap < call.window.taps(); ++tap) {
    const float* levels = call.levels + call.places[tap] * inputs;
    for (size_t i = 0; i < inputs; ++i) window[tap * inputs + i] = levels[i];
  }
  for (size_t first = 0; first < p.bias.size(); first += kWords) {
    const float* weights = weights_from(call, first, terms);
    const auto product = [&](size_t t) TREEATTN_LAMBDA {
      return window[t] * load<Floats>(weights + t * kWeightTile);
    };
    Ints totals{};
    for (size_t t = 0; t < terms;) {
      const size_t end = terms - t < kExactTerms ? terms : t + kExactTerms;
      Floats sums[kChains] = {};
      for (; t + kChains <= end; t += kChains) {
        TREEATTN_UNROLL
        for (size_t k = 0; k < kChains; ++k) sums[k] += product(t + k);
      }
      for (; t < end; ++t) sums[0] += product(t);
      totals += __builtin_convertvector(sums[0] + sums[1] + (sums[2] + sums[3]), Ints);
    }
    for (size_t j = 0; j < kWords && first + j < p.bias.size(); ++j) {
      put_sum<int32_t>(call, position, first + j, 0, totals[j]);
    }
  }
}

// Sums and rises of all scales come from one pass outwards from the middle.
template <class Lanes>
TREEATTN_INLINE void filter(const StageCall& call, uint32_t position, size_t row) {
  constexpr size_t kLanes = sizeof(Lanes) / sizeof(int32_t);
  const std::vector<Filter>& bank = call.stage.filters.bank;
  const size_t channels = call.stage.source.channels;
  const uint32_t* middle = call.places + call.window.taps() / 2;
  int32_t largest = 0;
  for (const Filter each : bank) largest = each.scale > largest ? each.scale : largest;
  // A store may alias anything, so what the loops need is read before them.
  const Map target = call.stage.target;
  const size_t step = (target.index(position, 1) - target.index(position, 0)) * call.length;
  int32_t* to = call.to + target.index(position, 0) * call.length + row;
  const float* levels = call.levels;
  const Filter *first = bank.data(), *end = first + bank.size();
  const bool adds = call.stage.adds;
  for (size_t c = 0; c < channels; ++c) {
    Lanes steps[1 << Filter::kMaxScale], boxes[Filter::kMaxScale + 1][2], sum{}, rise{};
    for (int32_t scale = 0, t = 0; scale <= largest; ++scale) {
      for (; t < 1 << scale; ++t) {
        const Lanes later = load<Lanes>(levels + (middle[t] * channels + c) * kLanes);
        const Lanes earlier = load<Lanes>(levels + (middle[-1 - t] * channels + c) * kLanes);
        sum += later + earlier, rise += steps[t] = later - earlier;
      }
      boxes[scale][Filter::kSum] = sum, boxes[scale][Filter::kRise] = rise;
    }
    const int32_t* weights = call.bands;
    for (const Filter* f = first; f < end; ++f, to += step) {
      const Filter each = *f;
      Lanes total{};
      if (each.kind < Filter::kFirstBand) {
        total = boxes[each.scale][each.kind];
      } else {
        for (int32_t t = 0; t < each.half(); ++t) total += steps[t] * *weights++;
      }
      store(to, adds ? each.value(total) + load<Lanes>(to) : each.value(total));
    }
  }
}

template <class Lanes>
TREEATTN_INLINE void pool(const StageCall& call, uint32_t position, size_t row) {
  const Map map = call.stage.source;
  const Operation operation = call.stage.operation;
  for (uint32_t c = 0; c < map.channels; ++c) {
    Lanes result{};
    int32_t count = 0;
    for (uint32_t tap = 0; tap < call.window.taps(); ++tap) {
      if (call.places[tap] == map.places()) continue;
      const size_t line = map.index(call.places[tap], c);
      const Lanes x =
          load<Lanes>(static_cast<const int32_t*>(call.from) + line * call.length + row);
      result = operation != Operation::max || count == 0 ? result + x : x > result ? x : result;
      ++count;
    }
    put(call, position, c, row,
        operation == Operation::mean && count > 0 ? result / count : result);
  }
}

}  // namespace

// `flatten` leaves no copy of an inline function that only this instruction set could run.
__attribute__((flatten)) void TREEATTN_ISA::run_stage(const StageCall& call) {
  const Map map = call.stage.source;
  const Window window = call.window;
  const bool linear = call.stage.operation == Operation::linear, single = call.length == 1;
  const bool filters = call.stage.operation == Operation::filters;
  for (size_t row = 0; row < call.length; row += kWords) {
    if (linear || filters) single ? write_row_levels(call) : write_levels(call, row);
    for (uint32_t position = 0; position < window.positions(); ++position) {
      const uint32_t down = position / window.across.count, across = position % window.across.count;
      for (uint32_t j = 0, *place = call.places; j < window.down.size; ++j) {
        const uint32_t y = window.down.at(down, j, map.height);
        for (uint32_t k = 0; k < window.across.size; ++k) {
          const uint32_t x = window.across.at(across, k, map.width);
          *place++ = y == kPadding || x == kPadding ? map.places() : y * map.width + x;
        }
      }
      if (linear) {
        single ? weigh_row(call, position) : weigh(call, position, row);
      } else if (filters) {
        single ? filter<int32_t>(call, position, 0) : filter<Ints>(call, position, row);
      } else {
        single ? pool<int32_t>(call, position, 0) : pool<Ints>(call, position, row);
      }
    }
  }
}

__attribute__((flatten)) void TREEATTN_ISA::to_lines(const float* rows, ptrdiff_t row_step,
                                                     size_t count, size_t columns, float* lines,
                                                     size_t length, size_t line_step) {
  for (size_t first = 0; first < length; first += kWords) {
    const float* starts[kWords];
    for (size_t r = 0; r < kWords; ++r) {
      starts[r] = rows + ptrdiff_t(first + r < count ? first + r : count - 1) * row_step;
    }
    for (size_t next = 0; next < columns; next += 4) {
      const size_t column = next + 4 < columns ? next : columns - 4;
      Words four[4];
      load_columns(starts, column, four);
      for (size_t i = 0; i < 4; ++i) store(lines + (column + i) * line_step + first, four[i]);
    }
  }
}

}  // namespace treeattn
