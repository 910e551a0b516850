#pragma once

#ifdef __CUDACC__
#define TREEATTN_INLINE __host__ __device__ __forceinline__
#else
#define TREEATTN_INLINE inline __attribute__((always_inline))
#endif
