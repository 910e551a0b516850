// fuzz COUNT MODEL.bin...: alters the models COUNT times, mends the checksum, and loads the result
// from a buffer of exactly its size. What loads must predict alike in the header and the engine.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "read_file.h"
#include "treeattn/engine.h"

using treeattn::Model;

static std::mt19937 random_bits(1);

static size_t below(size_t limit) { return random_bits() % limit; }

static void alter(std::vector<uint8_t>& bytes) {
  // The counts and widths are near the start, so half of the changes go there.
  const size_t at = below(below(2) ? bytes.size() : std::min<size_t>(bytes.size(), 48));
  switch (below(8)) {
    case 0:
      return bytes.resize(at + 1);
    case 1:
      return bytes.resize(bytes.size() + below(512), uint8_t(below(2) ? 0 : random_bits()));
    case 2:
      bytes.insert(bytes.begin() + at, uint8_t(random_bits()));
      return;
    case 3:
      bytes[at] = uint8_t(below(2) ? 0xff : random_bits());
      return;
    default:
      bytes[at] ^= uint8_t(1 << below(8));
  }
}

static void mend_checksum(std::vector<uint8_t>& bytes) {
  const size_t size = Model::trusted(bytes.data(), bytes.size()).nbytes;
  if (size < 8 || size > bytes.size()) return;
  const uint32_t crc = treeattn::crc32(bytes.data(), size - 4);
  for (size_t i = 0; i < 4; ++i) bytes[size - 4 + i] = uint8_t(crc >> 8 * i);
}

// A few bytes can ask for a window with millions of positions.
static double work(const Model& model) {
  double terms = 0;
  model.for_each_stage([&](const treeattn::PackedStage& stage) {
    terms += double(stage.target().size()) * (stage.operation == treeattn::Operation::trees
                                                  ? stage.window.taps()
                                                  : stage.forest.n_columns);
  });
  return terms;
}

static bool engine_agrees(const Model& model, size_t n_rows) {
  std::vector<float> rows(n_rows * model.n_columns);
  for (float& x : rows) {
    const uint32_t bits = random_bits();
    bits % 4 ? void(x = float(bits % 121) / 2 - 20) : void(std::memcpy(&x, &bits, sizeof x));
  }
  std::vector<int32_t> scores(n_rows * model.n_outputs), scratch(model.n_scratch);
  treeattn::Engine(model.data, model.nbytes)
      .scores({rows.data(), n_rows, model.n_columns}, scores.data(), 1);
  std::vector<int32_t> expected = scores;
  for (size_t r = 0; r < n_rows; r += 32) {
    model.score(rows.data() + r * model.n_columns, &expected[r * model.n_outputs], scratch.data());
  }
  return scores == expected;
}

int main(int argc, char** argv) {
  std::vector<std::vector<uint8_t>> seeds;
  for (int i = 2; i < argc; ++i) seeds.push_back(read_file<uint8_t>(argv[i]));
  size_t outcomes[7] = {};
  for (long round = 0; round < std::atol(argv[1]); ++round) {
    std::vector<uint8_t> altered = seeds[below(seeds.size())];
    for (size_t changes = 1 + below(3); changes > 0; --changes) alter(altered);
    mend_checksum(altered);
    std::vector<uint8_t> buffer(1 + altered.size());
    std::copy(altered.begin(), altered.end(), buffer.begin() + 1);
    Model model;
    const treeattn::Status status = model.open(buffer.data() + 1, altered.size());
    const size_t count = ++outcomes[size_t(status)];
    if (status != treeattn::Status::ok || work(model) > 1e6) continue;
    if (!engine_agrees(model, count % 16 == 0 && model.n_columns < 4096 ? 512 : 1)) {
      std::printf("the engine and the header disagree in round %ld\n", round);
      return 1;
    }
  }
  for (size_t status = 0; status < 7; ++status) {
    std::printf("%zu %s\n", outcomes[status], describe(treeattn::Status(status)));
  }
}
