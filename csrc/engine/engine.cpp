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
#include "engine/forest.h"
#include "engine/plan.h"
#include "engine/walker.h"
#include "treeattn/isa.h"

namespace treeattn {
namespace {

constexpr size_t kFewestBlockRows = 4;      // fewer rows never repay a block, nor planning one
constexpr double kCyclesPerThread = 400e3;  // less work does not repay starting a thread

Model opened(const std::vector<uint8_t>& bytes) {
  Model model;
  const Status status = model.open(bytes.data(), bytes.size());
  if (status != Status::ok) throw std::invalid_argument(describe(status));
  return model;
}

BlockKernel kernel_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return run_block_avx512;
  if (isa == Isa::avx2) return run_block_avx2;
#endif
  return run_block_baseline;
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
  BlockKernel kernel = kernel_for(active_isa());
  Walker walker;
  mutable std::once_flag planned;
  mutable std::optional<Plan> plan;

  State(const uint8_t* data, size_t size)
      : bytes(data, data + size), model(opened(bytes)), walker(decode(model)) {}

  // Calls visit(row, scratch) for each row, with `extra` words of scratch beyond the walker's.
  template <typename Visit>
  void walk(size_t n_rows, size_t extra, int threads, Visit visit) const {
    share_rows(n_rows, 64, n_rows * walker.cycles(), threads, [&] {
      return
          [&, scratch = std::unique_ptr<uint32_t[]>(new uint32_t[extra + walker.scratch_size()])](
              size_t first, size_t count) {
            for (size_t r = first; r < first + count; ++r) visit(r, scratch.get());
          };
    });
  }

  // Returns false, having done nothing, where walking the rows is faster.
  bool run_blocks(const float* rows, size_t n_rows, bool classes, int32_t* out, int threads) const {
    if (n_rows < kFewestBlockRows || model.n_slots > Plan::kMaxSlots) return false;
    std::call_once(planned, [this] { plan.emplace(decode(model)); });
    const double cycles = (n_rows + kBlockRows - 1) / kBlockRows * plan->cycles();
    if (cycles > n_rows * walker.cycles()) return false;
    share_rows(n_rows, 8 * kBlockRows, cycles, threads, [&] {
      return [&, runner = BlockRunner(*plan, kernel, model.n_columns, classes)](
                 size_t first, size_t n_range) mutable {
        for (const size_t end = first + n_range; first < end; first += kBlockRows) {
          const size_t count = std::min(kBlockRows, end - first);
          runner.run(rows + first * model.n_columns, count, n_rows - first);
          classes ? runner.copy_classes(count, out + first)
                  : runner.copy_scores(count, out + first * model.n_outputs);
        }
      };
    });
    return true;
  }
};

Engine::Engine(const void* bytes, size_t size)
    : state_(std::make_unique<State>(static_cast<const uint8_t*>(bytes), size)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const Model& Engine::model() const { return state_->model; }

void Engine::scores(const float* rows, size_t n_rows, int32_t* out, int threads) const {
  if (state_->run_blocks(rows, n_rows, false, out, threads)) return;
  const Model& m = model();
  state_->walk(n_rows, 0, threads, [&](size_t r, uint32_t* scratch) {
    state_->walker.score(rows + r * m.n_columns, out + r * m.n_outputs, scratch);
  });
}

void Engine::classes(const float* rows, size_t n_rows, int32_t* out, int threads) const {
  if (state_->run_blocks(rows, n_rows, true, out, threads)) return;
  const Model& m = model();
  state_->walk(n_rows, m.n_outputs, threads, [&](size_t r, uint32_t* scratch) {
    int32_t* scores = reinterpret_cast<int32_t*>(scratch);
    state_->walker.score(rows + r * m.n_columns, scores, scratch + m.n_outputs);
    out[r] = static_cast<int32_t>(m.best_class(scores));
  });
}

void Engine::leaves(const float* rows, size_t n_rows, int32_t* out, int threads) const {
  const Model& m = model();
  state_->walk(n_rows, 0, threads, [&](size_t r, uint32_t* scratch) {
    state_->walker.leaves(rows + r * m.n_columns, out + r * m.n_trees, scratch);
  });
}

}  // namespace treeattn
