// Checked launches on one-dimensional grids, and a thread's place in them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "kernels/cuda/device.h"

namespace treeattn::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__host__ __device__ constexpr int64_t ceil_div(int64_t count, int64_t size) {
  return (count + size - 1) / size;
}

// The least power of two that gives each item a lane, up to a warp.
__host__ __device__ constexpr int lanes_for(int64_t items) {
  return items > 16 ? 32 : items > 8 ? 16 : items > 4 ? 8 : items > 2 ? 4 : items > 1 ? 2 : 1;
}

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("treeattn: CUDA failed while ") + doing + ": " +
                           cudaGetErrorString(status));
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// A thread for each item. The last block may have threads to spare.
inline Grid threads_for(int64_t items, int threads = 256) {
  return {ceil_div(items, threads), threads};
}

inline Grid warps_for(int64_t items, int threads = 256) {
  return threads_for(items * kWarp, threads);
}

// `doing` completes the sentence "CUDA failed while ...". An empty grid launches nothing.
template <class... Parameters, class... Arguments>
void launch(const Device& device, const char* doing, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, doing);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks));
  config.blockDim = dim3(unsigned(grid.threads));
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), doing);
}

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int64_t warp_index() { return thread_index() / kWarp; }

__device__ __forceinline__ int lane_index() { return int(threadIdx.x % kWarp); }

// The block's `Grid::shared_bytes`.
extern __shared__ __align__(32) unsigned char block_memory[];

// Combines the values of the lanes whose indices differ only in the bits from `low` up to, but not
// including, `high`. The whole warp must call it, and each lane gets its group's result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, int low = 1, int high = kWarp) {
  for (int bit = low; bit < high; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value, int low = 1, int high = kWarp) {
  return warp_reduce(value, [](T a, T b) { return a + b; }, low, high);
}

// It ignores NaN.
template <class T>
__device__ __forceinline__ T warp_max(T value, int high = kWarp) {
  return warp_reduce(value, [](T a, T b) { return fmax(a, b); }, 1, high);
}

// Of two lanes that differ in `bit`, the lower gets the sum of their `low`, and the other of
// `high`.
template <class T>
__device__ __forceinline__ T warp_fold(T low, T high, int bit) {
  const bool upper = lane_index() & bit;
  return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
}

}  // namespace treeattn::cuda
