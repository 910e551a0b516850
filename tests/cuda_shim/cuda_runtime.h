// Stands in for the CUDA runtime, so that a C++ compiler builds .cu files that run on the CPU.
// Each CUDA thread is a fiber, which runs until it meets a barrier or a warp-wide operation.
//
// The environment sets the order of blocks and threads, and the device:
//   SHIM_ORDER=forward|backward|random  SHIM_SHARED_BYTES=49152  SHIM_MULTIPROCESSORS=2
// SHIM_DROPPED_BARRIER=file:line makes that __syncthreads do nothing, to show that tests notice.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ __thread

struct dim3 {
  unsigned x;
  constexpr dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlock };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace shim {

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);

// Waits for the whole warp to arrive from the same line, and returns what each lane brought.
struct alignas(8) Parcel {
  unsigned char bytes[24];
};
const Parcel* exchange(unsigned mask, const void* value, size_t size, int line);

template <class T>
T open(const Parcel& parcel) {
  static_assert(sizeof(T) <= sizeof(Parcel));
  T value;
  std::memcpy(&value, &parcel, sizeof(T));
  return value;
}

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096);
  return shim::run(*config, [&] { kernel(arguments...); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}

void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE());
unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE());

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  return shim::open<T>(shim::exchange(mask, &value, sizeof(T), line)[lane % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, int(threadIdx.x % 32) ^ bits, line);
}

inline unsigned atomicOr(unsigned* word, unsigned bits) {
  const unsigned old = *word;
  *word |= bits;
  return old;
}

inline unsigned atomicAdd(unsigned* word, unsigned more) { return (*word += more) - more; }
inline void __threadfence() {}

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __clz(int word) { return word == 0 ? 32 : __builtin_clz(word); }

inline unsigned __float_as_uint(float value) {
  unsigned word;
  std::memcpy(&word, &value, sizeof(word));
  return word;
}

inline float __uint_as_float(unsigned word) {
  float value;
  std::memcpy(&value, &word, sizeof(value));
  return value;
}

// PTX's mma.m16n8k8 on TF32, at its least precise: operands and sums are all cut towards zero.
#define TREEATTN_TENSOR_CORES
void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]);
