// fastfuzzy._cpu: one submodule of kernels for each instruction set that this processor has.
#include "binding.h"
#include "cpu/kernels.h"

namespace fastfuzzy {

template <>
struct FromPython<Quantifier> {
  using Tuple = std::pair<FromPython<PMean>::Tuple, std::vector<std::tuple<int, int, int, double>>>;
  static Quantifier convert(const Tuple& fields) {
    Quantifier quantifier{FromPython<PMean>::convert(fields.first), {}};
    for (const auto& [code, a, b, eps] : fields.second) {
      quantifier.steps.push_back({static_cast<Step::Code>(code), a, b, eps});
    }
    return quantifier;
  }
};

namespace {

template <class Spec>
void bind(py::module_& module, const char* name, CpuKernels::Kernel<Spec> kernel) {
  module.def(name, [kernel](const Grid& grid, const typename FromPython<Spec>::Tuple& spec,
                            const PyOperands& pairs, int threads) {
    const Operands operands = to_operands(grid, pairs);
    py::gil_scoped_release unlocked;
    kernel(grid, FromPython<Spec>::convert(spec), operands, threads);
  });
}

void bind_kernels(py::module_ module, const CpuKernels& kernels) {
  bind(module, "pmean_forward", kernels.pmean_forward);
  bind(module, "pmean_backward", kernels.pmean_backward);
  bind(module, "connective_forward", kernels.connective_forward);
  bind(module, "connective_backward", kernels.connective_backward);
  bind(module, "connective_backward_sum", kernels.connective_backward_sum);
  bind(module, "formula_forward", kernels.formula_forward);
  bind(module, "formula_backward", kernels.formula_backward);
}

}  // namespace
}  // namespace fastfuzzy

PYBIND11_MODULE(_cpu, module) {
  using namespace fastfuzzy;
  bind_grid(module);
  bind_kernels(module.def_submodule("portable"), portable::kernels);
#ifdef FF_HAS_AVX2
  // Every processor with these two has F16C as well.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    bind_kernels(module.def_submodule("avx2"), avx2::kernels);
  }
#endif
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
