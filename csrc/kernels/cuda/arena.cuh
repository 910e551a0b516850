// Gathers the arrays of a workspace, so that one allocation serves them all.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/cuda/launch.cuh"

namespace treeattn::cuda {

class Arena {
 public:
  // `allocate` or `place` will set `array`, unless it is empty.
  template <class T>
  void add(T*& array, int64_t count) {
    if (count > 0) arrays_.push_back({&array, count * sizeof(T), bytes_});
    bytes_ += ceil_div(count * sizeof(T), kAlignment) * kAlignment;
  }

  size_t bytes() const { return bytes_; }

  void allocate(const Device& device) const {
    if (!device.sanitized) return place(device.allocate(bytes_));
    for (const Array& array : arrays_) array.set(device.allocate(array.bytes));
  }

  void place(void* memory) const {
    for (const Array& array : arrays_)
      array.set(static_cast<unsigned char*>(memory) + array.offset);
  }

 private:
  static constexpr int kAlignment = 128;  // a line of the cache

  struct Array {
    void* pointer;  // to the caller's pointer
    size_t bytes, offset;

    void set(void* start) const { std::memcpy(pointer, &start, sizeof(start)); }
  };

  std::vector<Array> arrays_;
  size_t bytes_ = 0;
};

}  // namespace treeattn::cuda
