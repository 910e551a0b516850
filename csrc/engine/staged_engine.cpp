#include "engine/staged_engine.h"

#include <limits>

namespace treeattn {
namespace {

constexpr size_t kChunkValues = 1 << 17;  // of a map, or of gathered windows: within the cache
constexpr size_t kFewRows = 3;            // are faster one by one than in a vector's lanes
constexpr size_t kPlainRows = 48;         // in a chunk, unless trees need more for their blocks

size_t round_up(size_t count, size_t step) { return (count + step - 1) / step * step; }

std::vector<float> tiled_weights(const Linear& linear) {
  const size_t outputs = linear.bias.size(), terms = outputs ? linear.weights.size() / outputs : 0;
  std::vector<float> weights(round_up(outputs, kWeightTile) * terms);
  for (size_t p = 0; p < outputs; ++p) {
    for (size_t term = 0; term < terms; ++term) {
      weights[(p / kWeightTile * terms + term) * kWeightTile + p % kWeightTile] =
          linear.weights[p * terms + term];
    }
  }
  return weights;
}

std::vector<int32_t> band_weights(const Filters& filters) {
  std::vector<int32_t> weights;
  for (const Filter filter : filters.bank) {
    for (int32_t t = 0; filter.kind >= Filter::kFirstBand && t < filter.half(); ++t)
      weights.push_back(filter.weight(t));
  }
  return weights;
}

// The first value that starts a cache line, so that no vector lies in two.
template <typename T>
T* start(std::vector<T>& values) {
  return values.data() + -reinterpret_cast<uintptr_t>(values.data()) / sizeof(T) % kLineStep;
}

// Room for so many values, whatever was there before.
template <typename T>
T* room(std::vector<T>& values, size_t count) {
  if (values.size() < count + kLineStep) values.resize(count + kLineStep);
  return start(values);
}

}  // namespace

// One thread's lines.
class StagedEngine::Chunk {
 public:
  explicit Chunk(const StagedEngine& engine) : engine_(engine) {}

  // Returns the scores, as lines of `length()`.
  const int32_t* run(const Rows& rows, size_t first, size_t count) {
    length_ = count == 1 ? 1 : round_up(count, kLineStep), count_ = count;
    std::visit([&](auto data) { read(data + ptrdiff_t(first) * rows.row_step, rows); }, rows.data);
    scores_.assign(engine_.network_.unit.size() * length_, 0);
    for (const Step& step : engine_.steps_) {
      const Stage& stage = step.stage;
      int32_t* to = stage.adds ? scores_.data() : room(next_, stage.target.size() * length_);
      if (!step.forest) {
        run_kernel(step, to);
      } else if (stage.reads_input) {
        run_forest(step, start(input_), to);
      } else {
        run_forest(step, start(passed_), to);
      }
      if (!stage.adds) passed_.swap(next_);
    }
    return scores_.data();
  }

  size_t length() const { return length_; }

 private:
  template <typename T>
  void read(const T* data, const Rows& rows) {
    const ptrdiff_t columns = engine_.network_.input.size(), count = count_, length = length_;
    float* lines = room(input_, columns * length);
    const bool in_squares = rows.column_step == 1 && columns >= 4 && count > 1;
    if constexpr (std::is_same_v<T, float>) {
      if (in_squares) {
        return TREEATTN_ON(engine_.isa_,
                           to_lines(data, rows.row_step, count, columns, lines, length, length));
      }
    }
    for (ptrdiff_t first = 0; first < count; first += kLineStep) {
      const ptrdiff_t end = std::min<ptrdiff_t>(first + kLineStep, count);
      if (in_squares) {
        float* floats = room(levels_, columns * kLineStep);
        for (ptrdiff_t r = first; r < end; ++r)
          std::copy_n(data + r * rows.row_step, columns, floats + (r - first) * columns);
        TREEATTN_ON(engine_.isa_, to_lines(floats, columns, end - first, columns, lines + first,
                                           kLineStep, length));
      }
      for (ptrdiff_t c = 0; !in_squares && c < columns; ++c) {
        for (ptrdiff_t r = first; r < end; ++r)
          lines[c * length + r] = data[r * rows.row_step + c * rows.column_step];
      }
    }
  }

  void run_kernel(const Step& step, int32_t* to) {
    const Stage& stage = step.stage;
    const size_t places = (stage.source.places() + size_t{1}) * std::min(length_, kLineStep);
    const size_t levels =
        (places + step.window.taps()) * (stage.linear.columns.size() + stage.filters.offset.size());
    const void* from = stage.reads_input ? static_cast<void*>(start(input_)) : start(passed_);
    const StageCall call{stage,
                         step.window,
                         step.weights.data(),
                         step.bands.data(),
                         length_,
                         from,
                         to,
                         room(levels_, levels),
                         room(places_, step.window.taps())};
    TREEATTN_ON(engine_.isa_, run_stage(call));
  }

  // Each position of each row is a row for the forest, whose columns are lines too.
  template <typename T>
  void run_forest(const Step& step, const T* from, int32_t* to) {
    const Map source = step.stage.source, target = step.stage.target;
    const size_t columns = step.stage.forest.n_columns, outputs = target.channels;
    const size_t most = std::max(kChunkValues / (columns + outputs), kBlockRows / 8) / count_ + 1;
    for (size_t first = 0; first < target.places(); first += most) {
      const size_t positions = std::min(most, target.places() - first), rows = positions * count_;
      float* windows = room(levels_, columns * rows);
      for (size_t tap = 0; tap < step.window.taps(); ++tap) {
        for (size_t at = 0; at < positions; ++at) {
          const uint32_t place = step.window.place(source, first + at, tap);
          for (size_t c = 0; c < source.channels; ++c) {
            float* line = windows + (tap * source.channels + c) * rows + at * count_;
            place == kPadding ? std::fill_n(line, count_, std::numeric_limits<float>::quiet_NaN())
                              : std::copy_n(from + source.index(place, c) * length_, count_, line);
          }
        }
      }
      int32_t* sums = room(sums_, rows * outputs);
      step.forest->write_scores({windows, rows, 1, ptrdiff_t(rows)}, sums, 1,
                                [](int32_t sum, size_t) { return sum; });
      for (size_t at = 0; at < positions * outputs; ++at) {
        int32_t* line = to + target.index(first + at / outputs, at % outputs) * length_;
        const int32_t* own = sums + at / outputs * count_ * outputs + at % outputs;
        for (size_t r = 0; r < count_; ++r)
          line[r] = own[r * outputs] + (step.stage.adds ? line[r] : 0);
        if (!step.stage.adds)
          std::fill(line + count_, line + length_, 0);  // later sums must not overflow
      }
    }
  }

  const StagedEngine& engine_;
  size_t count_ = 0, length_ = 0;
  std::vector<float> input_, levels_;
  std::vector<int32_t> passed_, next_, scores_, sums_;
  std::vector<uint32_t> places_;
};

StagedEngine::StagedEngine(const Network& network)
    : network_(network), widest_(network.input.size()) {
  for (const Stage& stage : network.stages) {
    Step& step = steps_.emplace_back(Step{stage, stage.window.value_or(Window::whole(stage.source)),
                                          tiled_weights(stage.linear), band_weights(stage.filters),
                                          nullptr});
    if (stage.operation == Operation::trees)
      step.forest = std::make_unique<ForestEngine>(stage.forest);
    const double each = step.forest
                            ? step.forest->walker.cycles() / 8
                            : (step.weights.size() + stage.filters.offset.size() *
                                                         (step.bands.size() + step.window.taps())) /
                                  16.0;
    cycles_ += stage.source.size() + stage.target.places() * each;
    has_trees_ |= step.forest != nullptr;
    widest_ = std::max<size_t>(widest_, stage.target.size());
  }
}

void StagedEngine::run(const Rows& rows, int threads,
                       const std::function<void(size_t, const int32_t*)>& visit) const {
  const size_t most = std::min(round_up(kChunkValues / widest_ + 1, kLineStep),
                               has_trees_ ? kBlockRows : kPlainRows);
  const size_t chunk_rows = rows.count <= kFewRows ? 1 : most;
  share_rows(rows.count, chunk_rows, rows.count * cycles_, threads, [&] {
    return [&, chunk = Chunk(*this), row = std::vector<int32_t>(network_.unit.size())](
               size_t first, size_t count) mutable {
      const int32_t* scores = chunk.run(rows, first, count);
      for (size_t r = 0; r < count; ++r) {
        for (size_t v = 0; v < row.size(); ++v) row[v] = scores[v * chunk.length() + r];
        visit(first + r, row.data());
      }
    };
  });
}

}  // namespace treeattn
