// The batch engine: a model's predictions for many rows, on vector instructions and threads.
// Link the CMake target treeattn::engine. Its scores are those of Model::score, bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>

#include "treeattn/model.h"

namespace treeattn {

// A view of `count` rows of the model's n_columns. Each value is first rounded to float32.
struct Rows {
  std::variant<const float*, const double*, const uint8_t*, const int32_t*, const int64_t*,
               const int16_t*>
      data;
  size_t count;
  ptrdiff_t row_step, column_step = 1;  // in values: (columns, 1) row by row, (1, count) by column
};

// All methods may be called from several threads at once. `threads` is a ceiling, and 0 stands for
// the CPUs that the process may use.
class Engine {
 public:
  // Checks and copies the bytes; throws std::invalid_argument with the cause if they are unsound.
  Engine(const void* bytes, size_t size);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const Model& model() const;

  // out is [count, n_outputs].
  void scores(const Rows& rows, int32_t* out, int threads = 0) const;

  // out is [count, n_outputs]: Model::value of each score.
  void values(const Rows& rows, double* out, int threads = 0) const;

  // out is [count]: Model::best_class of each row.
  void classes(const Rows& rows, int32_t* out, int threads = 0) const;

  // For a model that is one forest, out is [count, trees]: the leaf reached, counted in level order
  // within its tree.
  void leaves(const Rows& rows, int32_t* out, int threads = 0) const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace treeattn
