// A warp's product of a 16 x 8 and an 8 x 8 matrix, held in registers as PTX's mma.m16n8k8 has
// them. With g = lane / 4 and t = lane % 4, a lane holds:
//   left    [g][t], [g + 8][t], [g][t + 4], [g + 8][t + 4]
//   right   [t][g], [t + 4][g]
//   result  [g][2t], [g][2t + 1], [g + 8][2t], [g + 8][2t + 1]
//
// Tensor cores keep 11 bits of a float32 and all of its range, so each number goes in as two
// pieces, which keep 20 or more. They round sums towards zero: callers move a sum out after a few
// products. In float64, and before sm_80, a lane loads all that its part of the result needs.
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

template <class Real>
constexpr bool kTensorCores =
#ifdef TREEATTN_TENSOR_CORES
    sizeof(Real) == sizeof(float);
#else
    false;
#endif

struct Lane {
  int g = lane_index() / 4, t = lane_index() % 4;
};

// A lane's part of a matrix, in its two pieces.
template <int kCount>
struct Operand {
  float high[kCount], low[kCount];

  __device__ __forceinline__ void set(int i, float value) {
    high[i] = __uint_as_float(__float_as_uint(value) & 0xffffe000);
    low[i] = value - high[i];
  }
};

using Left = Operand<4>;
using Right = Operand<2>;

__device__ __forceinline__ Left left_of(float a0, float a1, float a2, float a3) {
  Left a;
  a.set(0, a0), a.set(1, a1), a.set(2, a2), a.set(3, a3);
  return a;
}

// `kExact` says that the matrix holds only 0 and 1.
template <bool kExact = false>
__device__ __forceinline__ Right right_of(float b0, float b1) {
  Right b{{b0, b1}, {}};
  if constexpr (!kExact) b.set(0, b0), b.set(1, b1);
  return b;
}

// c += a * b, where there are tensor cores.
template <bool kExact = false, class Real>
__device__ __forceinline__ void multiply_add(Real (&c)[4], const Left& a, const Right& b) {
  if constexpr (!kExact) mma_tf32(c, a.high, b.low);
  mma_tf32(c, a.low, b.high);
  mma_tf32(c, a.high, b.high);
}

// Adds to result[j] the j-th 8 columns of the product of left(m, k) and right(k, n), for k up to
// `length`, a multiple of 8.
template <bool kExact = false, int kWidth, class Real, class LeftAt, class RightAt>
__device__ __forceinline__ void multiply(Real (&result)[kWidth][4], int length, LeftAt left,
                                         RightAt right) {
  const Lane lane;
  const int m = lane.g;
  if constexpr (kTensorCores<Real>) {
#pragma unroll 2
    for (int first = 0; first < length; first += 8) {
      const int k = first + lane.t;
      const Left a = left_of(left(m, k), left(m + 8, k), left(m, k + 4), left(m + 8, k + 4));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int n = 8 * j + lane.g;
        Real c[4] = {};
        multiply_add<kExact>(c, a, right_of<kExact>(right(k, n), right(k + 4, n)));
#pragma unroll
        for (int i = 0; i < 4; ++i) result[j][i] += c[i];
      }
    }
  } else {
#pragma unroll 2
    for (int k = 0; k < length; ++k) {
      const Real upper = left(m, k), lower = left(m + 8, k);
#pragma unroll
      for (int n = 0; n < 2 * kWidth; ++n) {
        const Real b = right(k, n / 2 * 8 + 2 * lane.t + n % 2);
        result[n / 2][n % 2] += upper * b, result[n / 2][2 + n % 2] += lower * b;
      }
    }
  }
}

}  // namespace treeattn::cuda
