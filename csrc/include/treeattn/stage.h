// One stage of a model, read in place: an operation at each position of a window.
#ifndef TREEATTN_STAGE_H_
#define TREEATTN_STAGE_H_

#include "treeattn/filters.h"
#include "treeattn/trees.h"

namespace treeattn {

// Firmware that loads only models of one forest can define this, and save the other stages' code.
#ifdef TREEATTN_FORESTS_ONLY
inline constexpr uint32_t kMaxStages = 0;
#else
inline constexpr uint32_t kMaxStages = 256;
#endif
inline constexpr uint32_t kMaxMap = 1 << 24;  // values of a stage, or places in all of its windows
inline constexpr uint32_t kPadding = 0xffffffff, kNanBits = 0x7fc00000;

enum class Operation : uint32_t { linear, trees, sum, max, mean, filters };

// The values that a stage reads. They lie place by place, or channel by channel if `planar`.
struct Map {
  uint32_t height = 1, width = 1, channels = 0;
  bool planar = false;

  TREEATTN_PORTABLE constexpr uint32_t places() const { return height * width; }
  TREEATTN_PORTABLE constexpr uint32_t size() const { return places() * channels; }
  TREEATTN_PORTABLE constexpr uint32_t index(uint32_t place, uint32_t channel) const {
    return planar ? channel * places() + place : place * channels + channel;
  }
};

// A window's `count` positions along one dimension. A stride of 0 spreads them over its whole
// length, as adaptive pooling does.
struct Axis {
  uint32_t count = 1, size = 1, stride = 1, dilation = 1, padding = 0;

  constexpr void parse(BitReader& in) {
    count = in.number(kMaxColumns), size = in.number(kMaxColumns), stride = in.number(kMaxColumns);
    dilation = in.number(kMaxColumns), padding = in.number(kMaxColumns);
    in.malformed |= count == 0 || size == 0;
  }

  // Where tap k of a position lies, or kPadding.
  TREEATTN_PORTABLE constexpr uint32_t at(uint64_t position, uint64_t k, uint32_t length) const {
    const uint64_t first = stride ? position * stride - padding : position * length / count;
    const uint64_t end = stride ? length : ((position + 1) * length + count - 1) / count;
    return first + k * dilation < end ? static_cast<uint32_t>(first + k * dilation) : kPadding;
  }
};

struct Window {
  Axis down, across;

  static constexpr Window whole(Map map) { return {{1, map.height}, {1, map.width}}; }
  TREEATTN_PORTABLE constexpr uint32_t positions() const { return down.count * across.count; }
  TREEATTN_PORTABLE constexpr uint32_t taps() const { return down.size * across.size; }

  TREEATTN_PORTABLE constexpr uint32_t place(Map map, uint32_t position, uint32_t tap) const {
    const uint32_t y = down.at(position / across.count, tap / across.size, map.height);
    const uint32_t x = across.at(position % across.count, tap % across.size, map.width);
    return y == kPadding || x == kPadding ? kPadding : y * map.width + x;
  }
};

// The bits of floats that lie `step` apart, or of NaN for the padding, where `first` is null.
struct Floats32 {
  const char* first;
  uint32_t step = 1;

  TREEATTN_PORTABLE uint32_t operator[](uint32_t i) const {
    uint32_t bits = kNanBits;
    if (first != nullptr) memcpy(&bits, first + size_t{i} * step * sizeof bits, sizeof bits);
    return bits;
  }
};

struct PackedStage {
  Operation operation = Operation::trees;
  bool reads_input = true;  // and not the latest stage that passes its values on
  bool adds = true;         // to the scores, channel by channel, and passes nothing on
  Map source;
  Window window;
  PackedForest forest;  // a linear stage is its `projection`, and any stage has its `n_outputs`
  PackedFilters filters;

  TREEATTN_PORTABLE constexpr Map target() const {
    return {window.down.count, window.across.count, forest.n_outputs, adds};
  }

  // How many sums `run` needs.
  TREEATTN_PORTABLE constexpr uint32_t n_sums() const {
    return forest.n_outputs + (operation == Operation::trees ? forest.projection.n_outputs : 0);
  }

  constexpr void parse(BitReader& in, Map input, Map passed) {
    *this = PackedStage();
    operation = static_cast<Operation>(in.number(5));
    reads_input = in.bits(1);
    adds = in.bits(1);
    source = reads_input ? input : passed;
    window = Window::whole(source);
    if (in.bits(1)) window.down.parse(in), window.across.parse(in);
    const uint32_t taps = in.product(window.down.size, window.across.size, kMaxColumns);
    const uint32_t positions = in.product(window.down.count, window.across.count, kMaxMap);
    const bool pools = operation > Operation::trees && operation != Operation::filters;
    forest.n_columns = in.product(taps, source.channels, pools ? kMaxMap : kMaxColumns);
    forest.n_outputs = pools ? source.channels : in.number(kMaxWidth);
    in.product(positions, taps, kMaxMap);
    in.malformed |= in.product(positions, forest.n_outputs, kMaxMap) == 0 || source.channels == 0 ||
                    (pools && reads_input);
    if (operation == Operation::trees) {
      forest.tap_step = in.bits(1) ? source.channels : 0;
      forest.parse_counts(in), forest.parse_arrays(in);
    }
    if (operation == Operation::filters && source.channels != 0) {
      filters.count = forest.n_outputs / source.channels;
      in.malformed |= forest.n_outputs % source.channels != 0;
      filters.parse(in, source.channels);
    }
    if (operation != Operation::linear) return;
    PackedLinear& linear = forest.projection;
    linear.n_outputs = forest.n_outputs, linear.taps = taps;
    linear.n_inputs = in.number(kMaxWidth);
    linear.groups = 1 + in.number(kMaxWidth);
    linear.activation = static_cast<Activation>(in.number(2));
    linear.loss = in.array(linear.n_inputs);
    linear.parse(in);
  }

  bool is_sound(const uint8_t* data) const {
    if (kMaxStages == 0 || operation == Operation::trees) return forest.is_sound(data);
    if (operation == Operation::filters)
      return filters.is_sound(data, window.taps(), source.channels);
    return operation != Operation::linear || forest.projection.is_sound(data, source.channels);
  }

  // No value is larger in size, where none that it reads is larger than `passed`.
  uint64_t bound(const uint8_t* data, uint64_t passed) const {
    if (kMaxStages == 0 || operation == Operation::trees) return forest.bound(data);
    if (operation == Operation::linear) return forest.projection.bound(data);
    if (operation == Operation::filters) return filters.bound(data);
    const uint64_t sum = passed * window.taps();
    return operation == Operation::sum || (operation == Operation::mean && sum > INT32_MAX)
               ? sum
               : passed;
  }

  // One position. `from` holds floats. `to` gets the bits of floats, or else is the scores.
  TREEATTN_PORTABLE void run(const uint8_t* data, const void* from, uint32_t position,
                             int32_t* sums, int32_t* to) const {
    const View view{*this, static_cast<const char*>(from), position};
    if (operation == Operation::linear) {
      forest.projection.apply(data, view, sums);
    } else if (operation == Operation::trees) {
      forest.score(data, view, sums, sums + forest.n_outputs);
    } else if (operation == Operation::filters) {
      filters.apply(data, view, window.taps(), source.channels, sums);
    } else {
      pool(view, sums);
    }
    for (uint32_t c = 0; c < forest.n_outputs; ++c) {
      int32_t& value = to[target().index(position, c)];
      value = adds ? value + sums[c] : static_cast<int32_t>(whole_bits(sums[c]));
    }
  }

 private:
  // The window at one position: by tap, or as one row.
  struct View {
    const PackedStage& stage;
    const char* values;
    uint32_t position;

    TREEATTN_PORTABLE Floats32 operator()(uint32_t tap) const {
      const Map map = stage.source;
      const uint32_t place = stage.window.place(map, position, tap);
      if (place == kPadding) return {nullptr};
      return {values + sizeof(float) * map.index(place, 0), map.index(0, 1)};
    }
    TREEATTN_PORTABLE uint32_t operator[](uint32_t column) const {
      return (*this)(column / stage.source.channels)[column % stage.source.channels];
    }
  };

  TREEATTN_PORTABLE void pool(const View& view, int32_t* sums) const {
    int32_t count = 0;
    for (uint32_t c = 0; c < source.channels; ++c) sums[c] = 0;
    for (uint32_t tap = 0; tap < window.taps(); ++tap) {
      const Floats32 values = view(tap);
      for (uint32_t c = 0; values.first != nullptr && c < source.channels; ++c) {
        const int32_t value = halves(values[c], 0) >> 1;
        sums[c] = operation != Operation::max     ? sums[c] + value
                  : count == 0 || value > sums[c] ? value
                                                  : sums[c];
      }
      count += values.first != nullptr;
    }
    for (uint32_t c = 0; operation == Operation::mean && count > 0 && c < source.channels; ++c) {
      sums[c] /= count;
    }
  }
};

}  // namespace treeattn

#endif  // TREEATTN_STAGE_H_
