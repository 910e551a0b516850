// One forest on many rows: in blocks, or by walking them, whichever is faster.
#pragma once

#include <mutex>
#include <optional>

#include "engine/block_runner.h"
#include "engine/plan.h"
#include "engine/row_reader.h"
#include "engine/threads.h"
#include "engine/walker.h"

namespace treeattn {

struct ForestEngine {
  static constexpr size_t kMinBlockRows = 4;  // fewer rows never repay a block, nor planning one
  static constexpr size_t kWalkedRows = 64;

  const Forest& forest;
  Isa isa = active_isa();
  BlockKernel kernel = TREEATTN_ON(isa, run_block);
  Walker walker{forest};
  std::vector<Span> spans = spans_read(forest);
  size_t n_slots = 0;
  mutable std::once_flag planned;
  mutable std::optional<Plan> plan;

  explicit ForestEngine(const Forest& given) : forest(given) {
    for (const Forest::Tree& tree : forest.trees) {
      for (const Forest::Node& node : tree.nodes) n_slots += node.chain.size();
    }
  }

  // Calls visit(index, reached, room) for each row, with its leaves and room for its scores.
  template <typename Visit>
  void walk(const Rows& rows, int threads, Visit visit) const {
    const size_t words = forest.bias.size() + walker.scratch_size();
    share_rows(rows.count, kWalkedRows, rows.count * walker.cycles(), threads, [&] {
      return [&, reader = RowReader(rows, forest.n_columns, spans),
              scratch = std::unique_ptr<uint32_t[]>(new uint32_t[words])](size_t first,
                                                                          size_t count) mutable {
        const float* pointers[kWalkedRows];
        reader.read(first, count, 0, pointers);
        int32_t* room = reinterpret_cast<int32_t*>(scratch.get());
        for (size_t at = 0, n; at < count; at += n) {
          n = std::min(walker.rows_at_once(), count - at);
          const uint32_t* reached =
              walker.reach(pointers + at, n, scratch.get() + forest.bias.size());
          for (size_t r = 0; r < n; ++r) visit(first + at + r, reached + r * walker.width(), room);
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
    if (rows.count < kMinBlockRows || n_slots > Plan::kMaxSlots) return false;
    std::call_once(planned, [this] { plan.emplace(forest); });
    const double cycles = (rows.count + kBlockRows - 1) / kBlockRows * plan->cycles();
    if (cycles > rows.count * walker.cycles()) return false;
    share_rows(rows.count, 8 * kBlockRows, cycles, threads, [&] {
      return [&, reader = RowReader(rows, forest.n_columns, spans),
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
    const size_t outputs = forest.bias.size();
    const auto take = [&](const BlockRunner& runner, size_t first, size_t count) {
      runner.copy_scores(count, out + first * outputs, convert);
    };
    if (run_blocks(rows, false, threads, take)) return;
    walk_scores(rows, threads, [&](size_t r, const int32_t* scores) {
      for (size_t v = 0; v < outputs; ++v) out[r * outputs + v] = convert(scores[v], v);
    });
  }
};

}  // namespace treeattn
