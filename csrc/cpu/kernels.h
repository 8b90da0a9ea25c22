// The CPU kernels, as one table for each instruction set.
#pragma once

#include "launch.h"

namespace fastfuzzy {

// One line of a formula's straight-line program: see fastfuzzy/_backends/program.py.
struct Step {
  enum Code { kLoad, kNot, kAnd, kOr, kSeed, kPull, kPullNegated, kAdd, kEmit } code;
  int a, b;
  double eps;
};

struct Quantifier {
  PMean mean;
  std::vector<Step> steps;
};

struct CpuKernels {
  template <class Spec>
  using Kernel = void (*)(const Grid&, const Spec&, const Operands&, int threads);

  Kernel<PMean> pmean_forward, pmean_backward;
  Kernel<Connective> connective_forward, connective_backward, connective_backward_sum;
  Kernel<Quantifier> formula_forward, formula_backward;
};

namespace portable {
extern const CpuKernels kernels;
}
namespace avx2 {
extern const CpuKernels kernels;
}

}  // namespace fastfuzzy
