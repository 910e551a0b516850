// Gathers the arrays of a workspace, so that one allocation serves them all.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/cuda/launch.cuh"

namespace treeattn::cuda {

class Arena {
 public:
  // `allocate` will set `array`, unless it is empty.
  template <class T>
  void add(T*& array, int64_t count) {
    if (count > 0) arrays_.push_back({&array, count * sizeof(T), bytes_});
    bytes_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
  }

  size_t bytes() const { return bytes_; }

  void allocate(const Device& device, bool zeroed) const {
    const auto take = [&](size_t bytes) {
      void* memory = device.allocate(bytes);
      if (zeroed) clear(device, memory, bytes);
      return static_cast<unsigned char*>(memory);
    };
    unsigned char* all = device.sanitized ? nullptr : take(bytes_);
    for (const Array& array : arrays_) {
      const void* start = device.sanitized ? take(array.bytes) : all + array.offset;
      std::memcpy(array.pointer, &start, sizeof(start));
    }
  }

 private:
  static constexpr int kAlignment = 128;  // a line of the cache

  struct Array {
    void* pointer;  // to the caller's pointer
    size_t bytes, offset;
  };

  std::vector<Array> arrays_;
  size_t bytes_ = 0;
};

}  // namespace treeattn::cuda
