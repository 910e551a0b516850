// The batch engine: a model's predictions for many rows, on vector instructions and threads.
// Link the CMake target treeattn::engine. Its scores are those of Model::score, bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "treeattn/model.h"

namespace treeattn {

// All methods may be called from several threads at once. `rows` is [n_rows, n_columns], row by
// row. `threads` is a ceiling, and 0 stands for the CPUs that the process may use.
class Engine {
 public:
  // Checks and copies the bytes; throws std::invalid_argument with the cause if they are unsound.
  Engine(const void* bytes, size_t size);
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const Model& model() const;

  // out is [n_rows, n_outputs].
  void scores(const float* rows, size_t n_rows, int32_t* out, int threads = 0) const;

  // out is [n_rows]: Model::best_class of each row.
  void classes(const float* rows, size_t n_rows, int32_t* out, int threads = 0) const;

  // out is [n_rows, n_trees]: the leaf reached, counted in level order within its tree.
  void leaves(const float* rows, size_t n_rows, int32_t* out, int threads = 0) const;

 private:
  struct State;
  std::unique_ptr<const State> state_;
};

}  // namespace treeattn
