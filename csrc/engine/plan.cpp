#include "engine/plan.h"

namespace treeattn {

Plan::Plan(const Forest& forest) : bias(forest.bias) {
  plan_trees(forest, plan_conditions(forest, *this), *this);
  n_masks = circuit.place_masks();
}

Program Plan::program() const {
  const auto size = [](const auto& array) { return static_cast<uint32_t>(array.size()); };
  return {{quads.data(), tiles.data(), stretches.data(), terms.data(), size(quads), n_field_tiles,
           n_ramp_tiles, size(bias), ramp_scale},
          comparisons.data(),
          phases.data(),
          circuit.batches.data(),
          circuit.operands.data(),
          sections.data(),
          runs.data(),
          lookups.data(),
          tables.data(),
          bias.data(),
          size(comparisons),
          n_verdicts(),
          size(phases),
          size(bias)};
}

uint32_t Plan::n_verdicts() const { return (comparisons.size() + 31) / 32 * kWindow; }

double Plan::cycles() const {
  double sums = 100.0 * bias.size();
  for (const Phase& p : phases)
    sums += p.n_outputs * (10.0 * p.n_lookups + 20.0 * p.n_runs + 64.0 * p.n_sections);
  const double per_row = 3.0 * phases.size() + 5.0 * comparisons.size() + 2.5 * quads.size() +
                         0.5 * tiles.size() + 0.15 * terms.size();
  return 2.0 * circuit.operands.size() + sums + kBlockRows * per_row;
}

void Plan::add_phase(Phase phase) {
  phase.needed_bytes = circuit.sliced_bytes_read();
  phase.n_batches = circuit.batch_gates();
  phases.push_back(phase);
}

}  // namespace treeattn
