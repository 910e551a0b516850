// What the emulated programs share. Their arguments are numbers, as name=value. Each array is a
// file in the working folder, which is written back; a missing file is a null.
#pragma once

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "kernels/args.h"
#include "kernels/cuda/device.h"

class Program {
 public:
  Program(int argc, char** argv) {
    for (int i = 1; i < argc; ++i) {
      char* equals = std::strchr(argv[i], '=');
      numbers_[std::string(argv[i], equals)] = std::atoll(equals + 1);
    }
  }

  ~Program() {
    for (const auto& [name, bytes] : files_) {
      std::ofstream(name, std::ios::binary).write(bytes.data(), bytes.size());
    }
  }

  int64_t number(const char* name) const { return numbers_.at(name); }

  template <class T>
  T* array(const char* name) {
    std::ifstream file(name, std::ios::binary | std::ios::ate);
    if (!file) return nullptr;
    std::vector<char>& bytes = files_[name] = std::vector<char>(file.tellg());
    file.seekg(0).read(bytes.data(), bytes.size());
    return reinterpret_cast<T*>(bytes.data());
  }

  // A forward pass makes the file `memo`, and a backward pass finds it.
  treeattn::Memo memo() {
    if (!number("keeps")) return {};
    if (void* data = array<void>("memo")) return {{}, data, int64_t(files_["memo"].size())};
    if (number("backward")) return {};
    return {
        [this](int64_t bytes) { return (files_["memo"] = std::vector<char>(bytes, -1)).data(); }};
  }

  treeattn::cuda::Device device() const {
    treeattn::cuda::Device device = treeattn::cuda::open_device(0, nullptr, allocate);
    device.sanitized = number("sanitized");
    device.chunk_bytes = number("chunk_bytes");
    return device;
  }

 private:
  // Full of NaN, so that reading what was never written shows. It lasts as long as the process.
  static void* allocate(size_t bytes) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 32, bytes)) std::abort();
    return std::memset(memory, 0xff, bytes);
  }

  std::map<std::string, int64_t> numbers_;
  std::map<std::string, std::vector<char>> files_;
};
