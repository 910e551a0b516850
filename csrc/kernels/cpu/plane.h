// The kernels' working memory.
#pragma once

#include <sys/mman.h>

#include <memory>

#include "simd/reals.h"

namespace treeattn::cpu {
namespace {

// The allocator reuses a block of up to this size. A larger one comes as fresh pages from the
// system, and a small fresh page costs more than the arithmetic that fills it.
constexpr int64_t kReusedBytes = 28 << 20;

inline void ask_for_large_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  if (bytes <= kReusedBytes) return;
  const int64_t skip = -reinterpret_cast<uintptr_t>(data) % kPage;
  madvise(static_cast<char*>(data) + skip, (bytes - skip) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

// Uninitialised lines of vectors, in memory of their own or in `memory`. The stride is an odd
// number of cache lines, so that a walk across the lines does not keep to a few cache sets.
class Plane {
 public:
  Plane() = default;
  Plane(int64_t lines, int64_t length, Vec* memory = nullptr)
      : lines_(lines),
        stride_(stride_of(length)),
        own_(memory ? nullptr : new CacheLine[lines * stride_ / kPerLine]),
        data_(memory ? memory : reinterpret_cast<Vec*>(own_.get())) {
    if (own_) ask_for_large_pages(data_, lines * stride_ * sizeof(Vec));
  }

  static int64_t stride_of(int64_t length) { return (ceil_div(length, kPerLine) | 1) * kPerLine; }

  Vec* operator[](int64_t line) const { return data_ + line * stride_; }
  int64_t stride() const { return stride_; }
  bool empty() const { return !data_; }
  void fill(Real value) const { std::fill_n(data_, lines_ * stride_, splat(value)); }
  // Its lines from `first` on, as rows of numbers.
  auto rows(int64_t first) const { return strided(reals((*this)[first]), stride_ * kLanes); }

 private:
  static constexpr int kPerLine = 64 / sizeof(Vec);
  struct alignas(64) CacheLine {
    Vec v[kPerLine];
  };
  int64_t lines_ = 0, stride_ = 0;
  std::unique_ptr<CacheLine[]> own_;
  Vec* data_ = nullptr;
};

}  // namespace
}  // namespace treeattn::cpu
