// Runs one pass of the training kernels. The arguments are the problem's numbers, as name=value.
// Each array is a file in the working folder, which is written back; a missing file is a null.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/kernels.h"

using namespace treeattn;

namespace {

std::map<std::string, int64_t> numbers;
std::map<std::string, std::vector<char>> files;
std::vector<std::unique_ptr<void, decltype(&std::free)>> workspace;

template <class T>
T* array(const std::string& name) {
  if (!std::filesystem::exists(name)) return nullptr;
  std::vector<char>& bytes = files[name] = std::vector<char>(std::filesystem::file_size(name));
  std::ifstream(name, std::ios::binary).read(bytes.data(), bytes.size());
  return reinterpret_cast<T*>(bytes.data());
}

// Full of NaN, so that reading what was never written shows.
void* allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 32, bytes)) std::abort();
  workspace.emplace_back(memory, &std::free);
  return std::memset(memory, 0xff, bytes);
}

template <class Real>
void run(const cuda::Device& device) {
  const Problem<Real> problem{Input(numbers.at("input")),
                              Read(numbers.at("read")),
                              numbers.at("join") != 0,
                              false,
                              int(numbers.at("depth")),
                              int(numbers.at("slots")),
                              numbers.at("rows"),
                              numbers.at("columns"),
                              numbers.at("inputs"),
                              numbers.at("trees"),
                              numbers.at("outputs"),
                              array<void>("x"),
                              array<int32_t>("ranges"),
                              array<Real>("select"),
                              array<Real>("negate"),
                              array<Real>("boundary"),
                              array<Real>("leaves"),
                              array<int64_t>("label")};
  if (!numbers.count("x_columns")) {
    return cuda::run(problem, Outputs<Real>{array<Real>("out"), array<Real>("share")}, device);
  }
  const Gradients<Real> grads{array<Real>("grad_out"),      array<Real>("grad_share"),
                              numbers.at("x_columns"),      array<Real>("grad_x"),
                              array<Real>("grad_select"),   array<Real>("grad_negate"),
                              array<Real>("grad_boundary"), array<Real>("grad_leaves")};
  cuda::run(problem, grads, device);
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    char* equals = std::strchr(argv[i], '=');
    numbers[std::string(argv[i], equals)] = std::atoll(equals + 1);
  }
  cuda::Device device = cuda::open_device(0, nullptr, allocate);
  device.sanitized = numbers.at("sanitized");
  device.chunk_bytes = numbers.at("chunk_bytes");
  numbers.at("real_bytes") == 4 ? run<float>(device) : run<double>(device);
  for (const auto& [name, bytes] : files) {
    std::ofstream(name, std::ios::binary).write(bytes.data(), bytes.size());
  }
}
