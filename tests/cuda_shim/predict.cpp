// Scores rows with a hardened model.
#include "kernels/cuda/predict.h"

#include "program.h"

int main(int argc, char** argv) {
  Program in(argc, argv);
  treeattn::Model model;
  if (model.open(in.array<void>("model"), in.number("nbytes")) != treeattn::Status::ok) return 1;
  treeattn::cuda::predict(model, in.array<float>("x"), in.number("rows"),
                          in.array<int32_t>("scores"), in.device());
}
