// Compiled once for each instruction set, with FF_TARGET naming it.
#include "cpu/kernels.h"

#include "cpu/connective.h"
#include "cpu/formula.h"
#include "cpu/pmean.h"

namespace fastfuzzy::FF_TARGET {
namespace {

// Arithmetic is in double for float64 tensors and in float for the rest.
template <class Spec, CpuKernels::Kernel<Spec> kFloat, CpuKernels::Kernel<Spec> kDouble>
void by_dtype(const Grid& grid, const Spec& spec, const Operands& operands, int threads) {
  const int input = std::is_same_v<Spec, Connective> ? int{kLeft} : int{kInput};
  (operands[input].dtype == DType::kFloat64 ? kDouble : kFloat)(grid, spec, operands, threads);
}

}  // namespace

const CpuKernels kernels = {
    by_dtype<PMean, pmean_forward<float>, pmean_forward<double>>,
    by_dtype<PMean, pmean_backward<float>, pmean_backward<double>>,
    by_dtype<Connective, connective_forward<float>, connective_forward<double>>,
    by_dtype<Connective, connective_backward<float>, connective_backward<double>>,
    by_dtype<Connective, connective_backward_sum<float>, connective_backward_sum<double>>,
    by_dtype<Quantifier, formula_forward<float>, formula_forward<double>>,
    by_dtype<Quantifier, formula_backward<float>, formula_backward<double>>,
};

}  // namespace fastfuzzy::FF_TARGET
