#include "refine/boolean/chain.h"

#include <algorithm>
#include <cmath>

namespace treeattn::boolean {
namespace {

Word leaving(const Exit& slot, const TruthTable& rows, int w) {
  return slot.value ? rows.input(slot.input)[w] : ~rows.input(slot.input)[w];
}

// Some first slots of a chain, and what they leave undecided.
struct Prefix {
  Chain slots;
  Mask open, right;

  explicit Prefix(const TruthTable& rows) : open(rows.all()), right(rows.words()) {}

  void append(const Exit& slot, const TruthTable& rows) {
    slots.push_back(slot);
    for (int w = 0; w < rows.words(); ++w) {
      const Word gone = open[w] & leaving(slot, rows, w);
      open[w] ^= gone;
      if (slot.right) right[w] |= gone;
    }
  }

  // The rows that go right if the open ones all go to the given side.
  Mask close(bool open_go_right) const {
    Mask mask = right;
    for (std::size_t w = 0; open_go_right && w < mask.size(); ++w) mask[w] |= open[w];
    return mask;
  }
};

double counting_steps(const TruthTable& rows) {
  return 200 + double(rows.n_inputs()) * (rows.n_planes() * (rows.words() + 6) + 12);
}

double n_log_n(int n) {
  const auto exact = [](int k) { return k ? k * std::log2(double(k)) : 0.0; };
  static const std::vector<double> table = [&] {
    std::vector<double> values(1 << 14);
    for (int k = 0; k < int(values.size()); ++k) values[k] = exact(k);
    return values;
  }();
  return n < int(table.size()) ? table[n] : exact(n);
}

double entropy(int off, int on) { return n_log_n(off + on) - n_log_n(off) - n_log_n(on); }

// One more slot for a prefix: its open rows go right where `input` has `value`, and else left.
struct Extension {
  double gain;
  int prefix, input;
  bool value;
};

class SplitSearch {
 public:
  SplitSearch(const TruthTable& rows, const Beam& beam, Random& random, Meter& meter)
      : rows_(rows), beam_(beam), random_(random), meter_(meter), total_(rows.count(rows.all())) {
    for (int p = 0; p < rows.n_planes(); p += 2) entropy_ += entropy(total_[p], total_[p + 1]);
  }

  Chain run() {
    std::vector<Prefix> prefixes{Prefix(rows_)};
    // The gains that chance alone offers spread with the root of the number of outputs.
    const double penalty = beam_.penalty * std::sqrt(rows_.n_planes() / 2);
    Chain best;
    double best_gain = -HUGE_VAL;
    for (int length = 1; length <= beam_.slots && length <= int(best.size()) + 2; ++length) {
      extensions_.clear();
      for (int k = 0; k < int(prefixes.size()); ++k) extend(prefixes[k], k);
      if (extensions_.empty()) break;
      double top_gain;
      prefixes = select(prefixes, top_gain);
      if (top_gain - penalty * length > best_gain + 1e-6) {
        best_gain = top_gain - penalty * length;
        best = prefixes[0].slots;
      }
      if (best_gain >= entropy_ - penalty * (length + 1) - 1e-6) break;  // it is unbeatable
    }
    return best;
  }

 private:
  void extend(const Prefix& prefix, int index) {
    const int planes = rows_.n_planes();
    const Counts open = rows_.count(prefix.open), right = rows_.count(prefix.right);
    rows_.count_by_input(prefix.open, set_);
    meter_.spend(counting_steps(rows_));
    for (int input = 0; input < rows_.n_inputs(); ++input) {
      const int* set = &set_[std::size_t(input) * planes];
      if (std::equal(set, set + planes, open.begin())) continue;
      if (std::all_of(set, set + planes, [](int n) { return n == 0; })) continue;
      for (bool value : {true, false}) {
        const auto going = [&](int p) { return right[p] + (value ? set[p] : open[p] - set[p]); };
        double gain = entropy_;
        for (int p = 0; p < planes; p += 2) {
          const int off = going(p), on = going(p + 1);
          gain -= entropy(off, on) + entropy(total_[p] - off, total_[p + 1] - on);
        }
        if (beam_.noise > 0 && gain < entropy_ - 1e-6) gain *= 1 - beam_.noise * uniform(random_);
        extensions_.push_back({gain, index, input, value});
        if (prefix.slots.empty()) break;  // the other value is the mirror image
      }
    }
  }

  // The best extensions, first to last. Either side of one can be left open for the next slot.
  std::vector<Prefix> select(const std::vector<Prefix>& prefixes, double& top_gain) {
    const auto worse = [](const Extension& a, const Extension& b) { return a.gain < b.gain; };
    std::make_heap(extensions_.begin(), extensions_.end(), worse);
    top_gain = extensions_[0].gain;
    std::vector<Prefix> chosen;
    chosen.reserve(beam_.width + 1);
    for (auto end = extensions_.end(); end != extensions_.begin(); --end) {
      if (int(chosen.size()) >= beam_.width) break;
      const Extension best = extensions_[0];
      std::pop_heap(extensions_.begin(), end, worse);
      for (bool right : {true, false}) {
        Prefix next = prefixes[best.prefix];
        next.append({best.input, best.value == right, right}, rows_);
        const auto same = [&](const Prefix& other) { return other.open == next.open; };
        if (std::none_of(chosen.begin(), chosen.end(), same)) chosen.push_back(std::move(next));
      }
    }
    return chosen;
  }

  const TruthTable& rows_;
  const Beam& beam_;
  Random& random_;
  Meter& meter_;
  const Counts total_;
  double entropy_ = 0;
  Counts set_;
  std::vector<Extension> extensions_;
};

// A chain with its last side spelled out, so that any slot can be taken out or put in.
struct List {
  Chain slots;
  bool otherwise_right;
};

struct Choice {
  List list;
  double merit;  // the pull of the rows that go right, less the slot_penalty of the slots
};

Mask route(const List& list, const TruthTable& rows) {
  Prefix prefix(rows);
  for (const Exit& slot : list.slots) prefix.append(slot, rows);
  return prefix.close(list.otherwise_right);
}

class Descent {
 public:
  Descent(const TruthTable& sides, int slots, double slot_penalty, Random& random, Meter& meter)
      : sides_(sides), slots_(slots), slot_penalty_(slot_penalty), random_(random), meter_(meter) {}

  Chain run(Chain chain) {
    const bool otherwise_right = !chain.back().right;
    best_ = weigh({std::move(chain), otherwise_right});
    for (double before = -HUGE_VAL; best_.merit > before + slot_penalty_ / 2 + 1e-9;) {
      before = best_.merit;
      sweep(List(best_.list));
    }
    // Last slots that agree with the last side decide nothing.
    Chain& slots = best_.list.slots;
    while (!slots.empty() && slots.back().right == best_.list.otherwise_right) slots.pop_back();
    return slots;
  }

 private:
  // Weighs every way to drop, replace or add one slot.
  void sweep(const List& list) {
    const int length = int(list.slots.size());
    for (int k = 0; k < length; ++k) {
      List shorter = list;
      shorter.slots.erase(shorter.slots.begin() + k);
      offer(weigh(shorter));
      insert(shorter, k);
      if (k + 1 < length) continue;
      shorter.otherwise_right = !shorter.otherwise_right;
      insert(shorter, k);
    }
    for (int k = 0; k <= length && length < slots_; ++k) insert(list, k);
  }

  void insert(const List& list, int position) {
    Prefix prefix(sides_);
    for (int k = 0; k < position; ++k) prefix.append(list.slots[k], sides_);
    const Mask right = route(list, sides_);
    const int planes = sides_.n_planes();
    const double base =
        pull(sides_.count(right).data(), planes) - slot_penalty_ * (list.slots.size() + 1);
    for (bool side : {false, true}) {
      Mask movable = prefix.open;
      for (int w = 0; w < sides_.words(); ++w) movable[w] &= side ? ~right[w] : right[w];
      const std::int64_t whole = pull(sides_.count(movable).data(), planes);
      sides_.count_by_input(movable, set_);
      meter_.spend(counting_steps(sides_));
      for (int input = 0; input < sides_.n_inputs(); ++input) {
        const std::int64_t set = pull(&set_[std::size_t(input) * planes], planes);
        for (bool value : {false, true}) {
          const double merit = base + (side ? 1 : -1) * (value ? set : whole - set);
          if (merit < best_.merit - 1e-9) continue;
          Choice choice{list, merit};
          choice.list.slots.insert(choice.list.slots.begin() + position, {input, value, side});
          offer(std::move(choice));
        }
      }
    }
  }

  Choice weigh(List list) const {
    const Counts right = sides_.count(route(list, sides_));
    const double merit = pull(right.data(), sides_.n_planes()) - slot_penalty_ * list.slots.size();
    return {std::move(list), merit};
  }

  // Ties go either way, which lets the search drift to chains that the subtrees like better.
  void offer(Choice choice) {
    const bool tie = std::abs(choice.merit - best_.merit) <= 1e-9;
    if (tie ? random_() % 2 : choice.merit > best_.merit) best_ = std::move(choice);
  }

  const TruthTable& sides_;
  const int slots_;
  const double slot_penalty_;
  Random& random_;
  Meter& meter_;
  Choice best_;
  Counts set_;
};

}  // namespace

bool goes_right(const Chain& chain, const TruthTable& rows, int row) {
  for (const Exit& slot : chain) {
    if (has(rows.input(slot.input), row) == slot.value) return slot.right;
  }
  return !chain.back().right;
}

Mask goes_right(const Chain& chain, const TruthTable& rows) {
  return route({chain, !chain.back().right}, rows);
}

std::int64_t pull(const int* counts, int n_planes) {
  std::int64_t sum = 0;
  for (int p = 0; p < n_planes; p += 2) sum += counts[p + 1] - counts[p];
  return sum;
}

Chain find_split(const TruthTable& rows, const Beam& beam, Random& random, Meter& meter) {
  return SplitSearch(rows, beam, random, meter).run();
}

Chain descend(Chain chain, const TruthTable& sides, int slots, double slot_penalty, Random& random,
              Meter& meter) {
  return Descent(sides, slots, slot_penalty, random, meter).run(std::move(chain));
}

}  // namespace treeattn::boolean
