// serve LIBRARY: runs digits.pt2 with no Python. LIBRARY is treeattn.ops.library_path().
#include <ATen/ops/from_file.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int argc, char** argv) {
  // Loading the library registers the operators that the package calls.
  if (argc != 2 || dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << (argc != 2 ? "usage: serve LIBRARY" : dlerror()) << "\n";
    return 2;
  }
  constexpr int64_t kImages = 300, kPixels = 64;
  const at::Tensor images = at::from_file("images.bin", false, kImages * kPixels, at::kFloat);
  const at::Tensor expected = at::from_file("classes.bin", false, kImages, at::kLong);

  torch::inductor::AOTIModelPackageLoader network("digits.pt2");
  const at::Tensor classes = network.run({images.view({kImages, kPixels})})[0].argmax(1);

  const int64_t same = classes.eq(expected).sum().item<int64_t>();
  std::cout << "C++: the same class as Python for " << same << " of " << kImages << " digits\n";
  return same == kImages ? 0 : 1;
}
