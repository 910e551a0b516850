// Shares a batch's rows between threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

namespace treeattn {

inline constexpr double kCyclesPerThread = 400e3;  // less work does not repay starting a thread

inline size_t usable_cpus() {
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

}  // namespace treeattn
