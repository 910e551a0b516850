// A warp's product of a 16 x 8 and an 8 x 8 matrix, held in registers as PTX's mma.m16n8k8 has
// them. With g = lane / 4 and t = lane % 4, a lane holds:
//   left    [g][t], [g + 8][t], [g][t + 4], [g + 8][t + 4]
//   right   [t][g], [t + 4][g]
//   result  [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
//
// Tensor cores keep 11 bits of a float32 and all of its range, so each number goes in as two
// pieces, which keep 20 or more. They round sums towards zero: callers move a sum out after a few
// products. Float64, and devices before sm_80, multiply through shuffles.
#pragma once

#include "kernels/cuda/launch.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define TREEATTN_TENSOR_CORES
__device__ __forceinline__ void mma_tf32(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}
#endif

namespace treeattn::cuda {

struct Lane {
  int g = lane_index() / 4, t = lane_index() % 4;
};

// A lane's part of a matrix, ready to be multiplied.
template <class Real, int kCount>
struct Operand {
  Real whole[kCount];

  __device__ __forceinline__ void set(int i, Real value) { whole[i] = value; }
  __device__ __forceinline__ void set_exact(int i, Real value) { whole[i] = value; }
};

template <class Real>
using Left = Operand<Real, 4>;
template <class Real>
using Right = Operand<Real, 2>;

// c += a * b. `kExact` says that b holds only 0 and 1.
template <bool kExact = false, class Real>
__device__ __forceinline__ void multiply_add(Real (&c)[4], const Left<Real>& a,
                                             const Right<Real>& b) {
  const Lane lane;
#pragma unroll 1
  for (int k = 0; k < 4; ++k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Real upper = __shfl_sync(kAllLanes, a.whole[2 * half], 4 * lane.g + k);
      const Real lower = __shfl_sync(kAllLanes, a.whole[2 * half + 1], 4 * lane.g + k);
      const Real even = __shfl_sync(kAllLanes, b.whole[half], 8 * lane.t + k);
      const Real odd = __shfl_sync(kAllLanes, b.whole[half], 8 * lane.t + 4 + k);
      c[0] += upper * even, c[1] += upper * odd, c[2] += lower * even, c[3] += lower * odd;
    }
  }
}

#ifdef TREEATTN_TENSOR_CORES
template <int kCount>
struct Operand<float, kCount> {
  float high[kCount], low[kCount];

  __device__ __forceinline__ void set(int i, float value) {
    high[i] = __uint_as_float(__float_as_uint(value) & 0xffffe000);
    low[i] = value - high[i];
  }
  __device__ __forceinline__ void set_exact(int i, float value) { high[i] = value, low[i] = 0; }
};

template <bool kExact = false>
__device__ __forceinline__ void multiply_add(float (&c)[4], const Left<float>& a,
                                             const Right<float>& b) {
  if constexpr (!kExact) mma_tf32(c, a.high, b.low);
  mma_tf32(c, a.low, b.high);
  mma_tf32(c, a.high, b.high);
}
#endif

template <class Real>
__device__ __forceinline__ Left<Real> left_of(Real a0, Real a1, Real a2, Real a3) {
  Left<Real> a;
  a.set(0, a0), a.set(1, a1), a.set(2, a2), a.set(3, a3);
  return a;
}

template <bool kExact = false, class Real>
__device__ __forceinline__ Right<Real> right_of(Real b0, Real b1) {
  Right<Real> b;
  if constexpr (kExact) {
    b.set_exact(0, b0), b.set_exact(1, b1);
  } else {
    b.set(0, b0), b.set(1, b1);
  }
  return b;
}

// Adds to result[j] the j-th 8 columns of the product of left(m, k) and right(k, n), for k up to
// `length`, a multiple of 8.
template <bool kExact = false, int kWidth, class Real, class LeftAt, class RightAt>
__device__ __forceinline__ void multiply(Real (&result)[kWidth][4], int length, LeftAt left,
                                         RightAt right) {
  const Lane lane;
#pragma unroll 2
  for (int first = 0; first < length; first += 8) {
    const int k = first + lane.t, m = lane.g;
    const auto a = left_of<Real>(left(m, k), left(m + 8, k), left(m, k + 4), left(m + 8, k + 4));
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      const int n = 8 * j + lane.g;
      Real c[4] = {};
      multiply_add<kExact>(c, a, right_of<kExact, Real>(right(k, n), right(k + 4, n)));
#pragma unroll
      for (int i = 0; i < 4; ++i) result[j][i] += c[i];
    }
  }
}

}  // namespace treeattn::cuda
