// torch.ops.treeattn.predict: a hardened model's integer scores, from its bytes.
// python/treeattn/ops.py adds its fake kernel and vmap.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <memory>
#include <mutex>

#include "bindings/checks.h"
#include "bindings/cuda_call.h"
#include "kernels/cuda/predict.h"
#include "treeattn/engine.h"

namespace treeattn::bindings {
namespace {

constexpr size_t kCachedEngines = 64;
constexpr int64_t kRowsPerTask = 2048;

// Checking and planning a model takes milliseconds, so the latest ones are kept, by their bytes.
std::shared_ptr<const Engine> engine_for(const Tensor& model) {
  static std::mutex mutex;
  static std::list<std::shared_ptr<const Engine>> latest;
  require(model.dim() == 1 && model.scalar_type() == ScalarType::Byte,
          "model must be a uint8 tensor of a Model's bytes");
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  const Tensor bytes =
      torch::stable::contiguous(model.is_cpu() ? model : torch::stable::to(model, cpu));
  const size_t size = bytes.numel();
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = std::find_if(latest.begin(), latest.end(), [&](const auto& engine) {
    const Model& known = engine->model();
    return known.nbytes <= size && std::memcmp(known.data, bytes.data_ptr(), known.nbytes) == 0;
  });
  if (found != latest.end()) {
    latest.splice(latest.begin(), latest, found);
  } else {
    latest.push_front(std::make_shared<const Engine>(bytes.data_ptr(), size));
    if (latest.size() > kCachedEngines) latest.pop_back();
  }
  return latest.front();
}

// float32 and float64 are read where they lie, whatever their strides.
template <typename T>
void score_on_cpu(const Engine& engine, const Tensor& rows, const Tensor& scores) {
  const auto* in = static_cast<const T*>(rows.data_ptr());
  auto* out = static_cast<int32_t*>(scores.data_ptr());
  const int64_t down = rows.stride(0), across = rows.stride(1), outputs = scores.size(1);
  torch::stable::parallel_for(0, rows.size(0), kRowsPerTask, [&](int64_t first, int64_t end) {
    engine.scores({in + first * down, static_cast<size_t>(end - first), down, across},
                  out + first * outputs, 1);
  });
}

void score_on_cuda(const Engine& engine, const Tensor& rows, const Tensor& scores) {
  const CudaCall call(rows);
  if constexpr (kCudaBuilt) {
    cuda::predict(engine.model(), static_cast<const float*>(rows.data_ptr()), rows.size(0),
                  static_cast<int32_t*>(scores.data_ptr()), call.device());
  }
}

Tensor as_float(const Tensor& x) {
  return x.scalar_type() == ScalarType::Float ? x : torch::stable::to(x, ScalarType::Float);
}

Tensor predict(Tensor x, Tensor model, int64_t outputs) {
  const std::shared_ptr<const Engine> engine = engine_for(model);
  const Model& layout = engine->model();
  require(x.dim() == 2 && x.size(1) == layout.n_columns, "x must have the shape [B, ",
          layout.n_columns, "], but has ", Shape::of(x));
  require(outputs == layout.n_outputs, "outputs must be ", layout.n_outputs, ", but is ", outputs);
  const Tensor scores = allocate(x, {{x.size(0), outputs}}, ScalarType::Int);
  if (x.is_cuda()) {
    score_on_cuda(*engine, torch::stable::contiguous(as_float(x)), scores);
  } else if (x.scalar_type() == ScalarType::Double) {
    score_on_cpu<double>(*engine, x, scores);
  } else {
    score_on_cpu<float>(*engine, as_float(x), scores);
  }
  return scores;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(treeattn, m) {
  m.def("predict(Tensor x, Tensor model, int outputs) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(treeattn, CPU, m) { m.impl("predict", TREEATTN_BOX(&predict)); }
STABLE_TORCH_LIBRARY_IMPL(treeattn, CUDA, m) { m.impl("predict", TREEATTN_BOX(&predict)); }

}  // namespace treeattn::bindings
