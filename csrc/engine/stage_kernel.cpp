// Compiled once for each instruction set, TREEATTN_ISA.
#include "engine/stage_kernel.h"

#include "simd/bytes.h"

namespace treeattn {
namespace {

// A product is at most 2^14 in size, so a float holds the sum of this many exactly.
constexpr size_t kExactTerms = 1024;

TREEATTN_INLINE void put(const StageCall& call, uint32_t position, uint32_t channel, size_t row,
                         Ints values) {
  int32_t* to = call.to + call.stage.target.index(position, channel) * call.length + row;
  store(to, call.stage.adds ? values + load<Ints>(to) : values);
}

// For one vector of rows: [places + 1, inputs], where the last place is the padding.
TREEATTN_INLINE void write_levels(const StageCall& call, size_t row) {
  const Linear& p = call.stage.linear;
  const Map map = call.stage.source;
  const size_t inputs = p.columns.size();
  for (size_t i = 0; i < inputs; ++i) {
    const int32_t exponent = p.exponent[i], offset = p.offset[i], fill = p.fill[i],
                  gain = p.gain[i];
    for (uint32_t place = 0; place < map.places(); ++place) {
      const size_t line = map.index(place, p.columns[i]);
      Ints x = load<Ints>(static_cast<const int32_t*>(call.from) + line * call.length + row);
      if (!call.stage.reads_input && exponent <= 0) {
        x = (x >> (exponent < -31 ? 31 : -exponent)) - offset;
        x = clamp(clamp(x, Ints{} - 32767, Ints{} + 32767) * gain >> 8, Ints{} - 127, Ints{} + 127);
      } else {
        int32_t lanes[kWords];
        store(lanes, call.stage.reads_input ? x : Ints(__builtin_convertvector(x, Floats)));
        for (int32_t& lane : lanes) lane = quantize(lane, exponent, offset, fill, gain);
        x = load<Ints>(lanes);
      }
      store(call.levels + (place * inputs + i) * kWords, __builtin_convertvector(x, Floats));
    }
    store(call.levels + (map.places() * inputs + i) * kWords, Floats{} + float(fill));
  }
}

TREEATTN_INLINE void weigh(const StageCall& call, uint32_t position, size_t first, size_t row) {
  const Linear& p = call.stage.linear;
  const size_t inputs = p.columns.size(), taps = call.window.taps();
  const float* weights = call.weights + first * taps * inputs;
  Ints totals[kSumsAtOnce] = {};
  Floats sums[kSumsAtOnce] = {};
  const auto flush = [&]() TREEATTN_LAMBDA {
    TREEATTN_UNROLL
    for (size_t j = 0; j < kSumsAtOnce; ++j)
      totals[j] += __builtin_convertvector(sums[j], Ints), sums[j] = Floats{};
  };
  for (size_t tap = 0, terms = 0; tap < taps; ++tap) {
    const float* levels = call.levels + call.places[tap] * inputs * kWords;
    for (size_t i = 0; i < inputs; ++i, weights += kSumsAtOnce) {
      const Floats level = load<Floats>(levels + i * kWords);
      TREEATTN_UNROLL
      for (size_t j = 0; j < kSumsAtOnce; ++j) sums[j] += level * weights[j];
      if (++terms % kExactTerms == 0) flush();
    }
  }
  flush();
  for (size_t j = 0; j < kSumsAtOnce && first + j < p.bias.size(); ++j) {
    const Ints sum = (totals[j] + p.bias[first + j]) >> p.shift[first + j];
    const Ints below = p.activation == Activation::none   ? sum
                       : p.activation == Activation::relu ? Ints{}
                                                          : -sum;
    put(call, position, first + j, row, sum < 0 ? below : sum);
  }
}

TREEATTN_INLINE void pool(const StageCall& call, uint32_t position, size_t row) {
  const Map map = call.stage.source;
  const Operation operation = call.stage.operation;
  for (uint32_t c = 0; c < map.channels; ++c) {
    Ints result{};
    int32_t count = 0;
    for (uint32_t tap = 0; tap < call.window.taps(); ++tap) {
      if (call.places[tap] == map.places()) continue;
      const size_t line = map.index(call.places[tap], c);
      const Ints x = load<Ints>(static_cast<const int32_t*>(call.from) + line * call.length + row);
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
  const bool linear = call.stage.operation == Operation::linear;
  for (size_t row = 0; row < call.length; row += kWords) {
    if (linear) write_levels(call, row);
    for (uint32_t position = 0; position < window.positions(); ++position) {
      const uint32_t down = position / window.across.count, across = position % window.across.count;
      for (uint32_t j = 0, *place = call.places; j < window.down.size; ++j) {
        const uint32_t y = window.down.at(down, j, map.height);
        for (uint32_t k = 0; k < window.across.size; ++k) {
          const uint32_t x = window.across.at(across, k, map.width);
          *place++ = y == kPadding || x == kPadding ? map.places() : y * map.width + x;
        }
      }
      if (!linear) pool(call, position, row);
      for (size_t first = 0; first < call.stage.linear.bias.size(); first += kSumsAtOnce)
        weigh(call, position, first, row);
    }
  }
}

}  // namespace treeattn
