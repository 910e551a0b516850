// Runs one pass of the training kernels.
#include "kernels/cuda/kernels.h"
#include "program.h"

using namespace treeattn;

template <class Real>
void train(Program& in) {
  Problem<Real> p{};
  p.input = Input(in.number("input"));
  p.read = Read(in.number("read"));
  p.join = in.number("join");
  p.depth = int(in.number("depth"));
  p.slots = int(in.number("slots"));
  p.rows = in.number("rows");
  p.columns = in.number("columns");
  p.inputs = in.number("inputs");
  p.trees = in.number("trees");
  p.outputs = in.number("outputs");
  p.x = in.array<void>("x");
  p.ranges = in.array<int32_t>("ranges");
  p.select = in.array<Real>("select");
  p.negate = in.array<Real>("negate");
  p.boundary = in.array<Real>("boundary");
  p.leaves = in.array<Real>("leaves");
  p.label = in.array<int64_t>("label");
  p.coarse = in.number("coarse");
  p.shortlist = in.array<int32_t>("shortlist");
  p.listed = in.number("listed");
  p.loss = {Leaf(in.number("loss")),    Real(0.1),
            in.array<Real>("progress"), in.array<Real>("target"),
            in.array<Real>("weight"),   in.array<Real>("state")};
  if (!in.number("backward")) {
    return cuda::run(p, Outputs<Real>{in.array<Real>("out"), in.array<Real>("share")}, in.device(),
                     in.memo());
  }
  Gradients<Real> grad{};
  grad.out = in.array<Real>("grad_out");
  grad.share = in.array<Real>("grad_share");
  grad.x_columns = in.number("x_columns");
  grad.x = in.array<Real>("grad_x");
  grad.select = in.array<Real>("grad_select");
  grad.negate = in.array<Real>("grad_negate");
  grad.boundary = in.array<Real>("grad_boundary");
  grad.leaves = in.array<Real>("grad_leaves");
  cuda::run(p, grad, in.device(), in.memo());
}

int main(int argc, char** argv) {
  Program in(argc, argv);
  in.number("real_bytes") == 4 ? train<float>(in) : train<double>(in);
}
