// A hardened model's scores on a GPU. Plain C++, for the bindings.
#pragma once

#include <cstdint>

#include "kernels/cuda/device.h"
#include "treeattn/model.h"

namespace treeattn::cuda {

// `model` was opened on the host, and may be gone when this returns. `rows` [n_rows, n_columns] and
// `scores` [n_rows, n_outputs] are on the device.
void predict(const Model& model, const float* rows, int64_t n_rows, int32_t* scores,
             const Device& device);

}  // namespace treeattn::cuda
