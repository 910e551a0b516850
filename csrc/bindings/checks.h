// Checks of the operators' arguments. `call` in python/treeattn/ops.py knows the errors by their
// messages, as their types do not reach Python in every release of torch.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace treeattn::bindings {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

struct Shape {
  std::vector<int64_t> sizes;

  static Shape of(const Tensor& t) { return {{t.sizes().begin(), t.sizes().end()}}; }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (size_t i = 0; i < shape.sizes.size(); ++i) out << (i ? ", " : "") << shape.sizes[i];
    return out << ']';
  }
};

template <class... Words>
void require(bool holds, const Words&... words) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << words);
  throw std::invalid_argument(message.str());
}

template <auto kBoxed>
void marking_bad_arguments(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kBoxed(stack, arguments, results);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(std::string("treeattn got a bad argument: ") + error.what());
  }
}

#define TREEATTN_BOX(function) marking_bad_arguments<TORCH_BOX(function)>

// An empty tensor on the device of `like`. The stable ABI does not say why a call failed, but with
// sound arguments only memory can be lacking.
inline Tensor allocate(const Tensor& like, const Shape& shape, ScalarType dtype) {
  try {
    return torch::stable::new_empty(like, shape.sizes, dtype);
  } catch (const std::runtime_error&) {
    std::ostringstream message;
    message << (like.is_cuda() ? "CUDA" : "CPU") << " out of memory: treeattn could not allocate "
            << shape << " of " << dtype << "; use fewer rows at a time, or a smaller layer";
    throw std::runtime_error(message.str());
  }
}

// Returns the tensor, contiguous. `pattern` names the dimensions of `shape`.
inline Tensor checked(const char* name, const Tensor& tensor, const char* pattern,
                      const Shape& shape, ScalarType dtype, const Tensor& like) {
  const Shape actual = Shape::of(tensor);
  require(actual.sizes == shape.sizes, name, " must have the shape ", pattern, " = ", shape,
          ", but has ", actual);
  require(tensor.scalar_type() == dtype, name, " must have the dtype ", dtype, ", but has ",
          tensor.scalar_type());
  require(tensor.is_cpu() == like.is_cpu() && tensor.get_device_index() == like.get_device_index(),
          name, " must be on the same device as the other arguments");
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

}  // namespace treeattn::bindings
