#include "treeattn/engine.h"

#include <atomic>
#include <future>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

#include "engine/block_runner.h"
#include "engine/plan.h"
#include "engine/row_reader.h"
#include "engine/walker.h"
#include "format/forest.h"
#include "simd/dispatch.h"

namespace treeattn {
namespace {

constexpr size_t kMinBlockRows = 4;  // fewer rows never repay a block, nor planning one
constexpr size_t kWalkedRows = 64;
constexpr double kCyclesPerThread = 400e3;  // less work does not repay starting a thread

Model opened(const std::vector<uint8_t>& bytes) {
  Model model;
  const Status status = model.open(bytes.data(), bytes.size());
  if (status != Status::ok) throw std::invalid_argument(describe(status));
  return model;
}

size_t usable_cpus() {
#if defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// Each thread calls make_worker() once, and the result as worker(first, count) for ranges of up to
// `step` rows, until none is left.
template <typename MakeWorker>
void share_rows(size_t n_rows, size_t step, double cycles, int threads, MakeWorker make_worker) {
  if (threads < 0) throw std::invalid_argument("threads must be 0, for all CPUs, or more");
  std::atomic<size_t> next{0};
  const auto work = [&] {
    auto worker = make_worker();
    for (size_t first; (first = next.fetch_add(step)) < n_rows;) {
      worker(first, std::min(step, n_rows - first));
    }
  };
  size_t count =
      std::min(static_cast<size_t>(cycles / kCyclesPerThread), (n_rows + step - 1) / step);
  if (count > 1) count = std::min(count, threads == 0 ? usable_cpus() : threads);
  std::vector<std::future<void>> others;
  for (size_t t = 1; t < count; ++t) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, work));
  }
  work();
  for (std::future<void>& other : others) other.get();
}

}  // namespace

struct Engine::State {
  std::vector<uint8_t> bytes;
  Model model;
  Isa isa = active_isa();
  BlockKernel kernel = TREEATTN_ON(isa, run_block);
  Forest forest;
  Walker walker{forest};
  std::vector<Span> spans = spans_read(forest);
  mutable std::once_flag planned;
  mutable std::optional<Plan> plan;

  State(const uint8_t* data, size_t size)
      : bytes(data, data + size), model(opened(bytes)), forest(decode(model)) {}

  // Calls visit(index, reached, room) for each row, with its leaves and room for its scores.
  template <typename Visit>
  void walk(const Rows& rows, int threads, Visit visit) const {
    const size_t words = model.n_outputs + walker.scratch_size();
    share_rows(rows.count, kWalkedRows, rows.count * walker.cycles(), threads, [&] {
      return [&, reader = RowReader(rows, model.n_columns, spans),
              scratch = std::unique_ptr<uint32_t[]>(new uint32_t[words])](size_t first,
                                                                          size_t count) mutable {
        const float* pointers[kWalkedRows];
        reader.read(first, count, 0, pointers);
        int32_t* room = reinterpret_cast<int32_t*>(scratch.get());
        for (size_t at = 0, n; at < count; at += n) {
          n = std::min(walker.rows_at_once(), count - at);
          const uint32_t* reached = walker.reach(pointers + at, n, scratch.get() + model.n_outputs);
          for (size_t r = 0; r < n; ++r) visit(first + at + r, reached + r * model.n_trees, room);
        }
      };
    });
  }

  // Calls visit(index, scores) for each row.
  template <typename Visit>
  void walk_scores(const Rows& rows, int threads, Visit visit) const {
    walk(rows, threads, [&](size_t r, const uint32_t* reached, int32_t* scores) {
      walker.score(reached, scores);
      visit(r, scores);
    });
  }

  // Calls take(runner, first, count) after each block. Returns false, having done nothing, where
  // walking the rows is faster.
  template <typename Take>
  bool run_blocks(const Rows& rows, bool classes, int threads, Take take) const {
    if (rows.count < kMinBlockRows || model.n_slots > Plan::kMaxSlots) return false;
    std::call_once(planned, [this] { plan.emplace(forest); });
    const double cycles = (rows.count + kBlockRows - 1) / kBlockRows * plan->cycles();
    if (cycles > rows.count * walker.cycles()) return false;
    share_rows(rows.count, 8 * kBlockRows, cycles, threads, [&] {
      return [&, reader = RowReader(rows, model.n_columns, spans),
              runner = BlockRunner(*plan, kernel, classes)](size_t first, size_t n_range) mutable {
        for (const size_t end = first + n_range; first < end; first += kBlockRows) {
          const size_t count = std::min(kBlockRows, end - first);
          runner.run(reader, first, count);
          take(runner, first, count);
        }
      };
    });
    return true;
  }

  // Writes convert(score, output) for each score.
  template <typename Out, typename Convert>
  void write_scores(const Rows& rows, Out* out, int threads, Convert convert) const {
    const size_t outputs = model.n_outputs;
    const auto take = [&](const BlockRunner& runner, size_t first, size_t count) {
      runner.copy_scores(count, out + first * outputs, convert);
    };
    if (run_blocks(rows, false, threads, take)) return;
    walk_scores(rows, threads, [&](size_t r, const int32_t* scores) {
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
  const double* origin = state_->forest.origin.data();
  const float* unit = state_->forest.unit.data();
  state_->write_scores(rows, out, threads, [=](int32_t score, size_t v) {
    return origin[v] + static_cast<double>(unit[v]) * score;
  });
}

void Engine::classes(const Rows& rows, int32_t* out, int threads) const {
  const auto take = [&](const BlockRunner& runner, size_t first, size_t count) {
    std::copy_n(runner.classes(), count, out + first);
  };
  if (state_->run_blocks(rows, true, threads, take)) return;
  state_->walk_scores(rows, threads, [&](size_t r, const int32_t* scores) {
    out[r] = static_cast<int32_t>(model().best_class(scores));
  });
}

void Engine::leaves(const Rows& rows, int32_t* out, int threads) const {
  state_->walk(rows, threads, [&](size_t r, const uint32_t* reached, int32_t*) {
    state_->walker.leaves(reached, out + r * model().n_trees);
  });
}

}  // namespace treeattn
