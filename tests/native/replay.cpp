// replay CASE...: checks the engine and the header on CASE.bin and CASE.rows against CASE.scores.
#include <cstdio>
#include <string>

#include "read_file.h"
#include "treeattn/engine.h"

static bool agrees(const std::string& name) {
  const auto bytes = read_file<uint8_t>(name + ".bin");
  const auto rows = read_file<float>(name + ".rows");
  const auto expected = read_file<int32_t>(name + ".scores");
  const treeattn::Engine engine(bytes.data(), bytes.size());
  const treeattn::Model& model = engine.model();
  const size_t n_rows = expected.size() / model.n_outputs;

  std::vector<int32_t> scores(expected.size()), classes(n_rows), scratch(model.n_scratch);
  engine.scores({rows.data(), n_rows, model.n_columns}, scores.data());
  std::vector<double> by_column(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) {
    by_column[i % model.n_columns * n_rows + i / model.n_columns] = rows[i];
  }
  engine.classes({by_column.data(), n_rows, 1, ptrdiff_t(n_rows)}, classes.data());
  for (size_t r = 0; r < n_rows; ++r) {
    if (classes[r] != int32_t(model.best_class(&expected[r * model.n_outputs]))) return false;
  }
  if (scores != expected) return false;
  for (size_t r = 0; r < n_rows; r += 16) {
    model.score(&rows[r * model.n_columns], &scores[r * model.n_outputs], scratch.data());
    engine.scores({&rows[(n_rows - 1 - r) * model.n_columns], 1, model.n_columns},
                  &scores[(n_rows - 1 - r) * model.n_outputs]);
  }
  return scores == expected;
}

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) std::printf("%s\n", agrees(argv[i]) ? "agrees" : argv[i]);
}
