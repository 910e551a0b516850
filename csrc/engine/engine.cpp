#include "treeattn/engine.h"

#include <stdexcept>
#include <vector>

#include "engine/forest.h"

namespace treeattn {

struct Engine::State {
  std::vector<uint8_t> bytes;
  Model model;
  std::vector<int32_t> leaf_in_tree;

  State(const uint8_t* data, size_t size) : bytes(data, data + size) {
    const Status status = model.open(bytes.data(), bytes.size());
    if (status != Status::ok) throw std::invalid_argument(describe(status));
    decode(model, &leaf_in_tree);
  }
};

Engine::Engine(const void* bytes, size_t size)
    : state_(std::make_unique<State>(static_cast<const uint8_t*>(bytes), size)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const Model& Engine::model() const { return state_->model; }

void Engine::scores(const float* rows, size_t n_rows, int32_t* out, int) const {
  const Model m = model();
  std::vector<int32_t> projected(m.n_projections);
  for (size_t r = 0; r < n_rows; ++r) {
    m.score(rows + r * m.n_columns, out + r * m.n_outputs, projected.data());
  }
}

void Engine::classes(const float* rows, size_t n_rows, int32_t* out, int) const {
  const Model m = model();
  std::vector<int32_t> projected(m.n_projections), scores(m.n_outputs);
  for (size_t r = 0; r < n_rows; ++r) {
    m.score(rows + r * m.n_columns, scores.data(), projected.data());
    out[r] = static_cast<int32_t>(m.best_class(scores.data()));
  }
}

void Engine::leaves(const float* rows, size_t n_rows, int32_t* out, int) const {
  const Model m = model();
  std::vector<int32_t> projected(m.n_projections);
  for (size_t r = 0; r < n_rows; ++r) {
    const float* row = rows + r * m.n_columns;
    m.project(row, projected.data());
    for (uint32_t tree = 0; tree < m.n_trees; ++tree) {
      *out++ = state_->leaf_in_tree[m.walk(tree, row, projected.data())];
    }
  }
}

}  // namespace treeattn
