#include "treeattn/engine.h"

#include "engine/staged_engine.h"

namespace treeattn {
namespace {

Model opened(const std::vector<uint8_t>& bytes) {
  Model model;
  const Status status = model.open(bytes.data(), bytes.size());
  if (status != Status::ok) throw std::invalid_argument(describe(status));
  return model;
}

}  // namespace

struct Engine::State {
  std::vector<uint8_t> bytes;
  Model model;
  Network network;
  StagedEngine stages{network};
  const ForestEngine* alone = network.is_one_forest() ? &stages.forest(0) : nullptr;

  State(const uint8_t* data, size_t size)
      : bytes(data, data + size), model(opened(bytes)), network(decode(model)) {}

  // Calls visit(index, scores) for each row.
  template <typename Visit>
  void each_row(const Rows& rows, int threads, Visit visit) const {
    alone ? alone->walk_scores(rows, threads, visit) : stages.run(rows, threads, visit);
  }

  // Writes convert(score, output) for each score.
  template <typename Out, typename Convert>
  void write_scores(const Rows& rows, Out* out, int threads, Convert convert) const {
    if (alone) return alone->write_scores(rows, out, threads, convert);
    stages.run(rows, threads,
               [&, outputs = size_t{model.n_outputs}](size_t r, const int32_t* scores) {
                 for (size_t v = 0; v < outputs; ++v) out[r * outputs + v] = convert(scores[v], v);
               });
  }
};

Engine::Engine(const void* bytes, size_t size)
    : state_(std::make_unique<State>(static_cast<const uint8_t*>(bytes), size)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const Model& Engine::model() const { return state_->model; }

void Engine::scores(const Rows& rows, int32_t* out, int threads) const {
  state_->write_scores(rows, out, threads, [](int32_t score, size_t) { return score; });
}

void Engine::values(const Rows& rows, double* out, int threads) const {
  const double* origin = state_->network.origin.data();
  const float* unit = state_->network.unit.data();
  state_->write_scores(rows, out, threads, [=](int32_t score, size_t v) {
    return origin[v] + static_cast<double>(unit[v]) * score;
  });
}

void Engine::classes(const Rows& rows, int32_t* out, int threads) const {
  const auto take = [&](const BlockRunner& runner, size_t first, size_t count) {
    std::copy_n(runner.classes(), count, out + first);
  };
  if (state_->alone && state_->alone->run_blocks(rows, true, threads, take)) return;
  state_->each_row(rows, threads, [&](size_t r, const int32_t* scores) {
    out[r] = static_cast<int32_t>(model().best_class(scores));
  });
}

void Engine::leaves(const Rows& rows, int32_t* out, int threads) const {
  const ForestEngine* alone = state_->alone;
  if (!alone)
    throw std::invalid_argument("only a model that is one forest has a leaf for each tree");
  alone->walk(rows, threads, [&](size_t r, const uint32_t* reached, int32_t*) {
    alone->walker.leaves(reached, out + r * alone->forest.trees.size());
  });
}

}  // namespace treeattn
