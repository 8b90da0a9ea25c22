// fastfuzzy._cuda
#include "binding.h"
#include "cuda/kernels.h"

namespace fastfuzzy {
namespace {

template <class Spec>
void bind(py::module_& module, const char* name,
          void (*kernel)(const Grid&, const Spec&, const Operands&, const cuda::Queue&)) {
  module.def(name, [kernel](const Grid& grid, const typename FromPython<Spec>::Tuple& spec,
                            const PyOperands& pairs, int device, std::uintptr_t stream,
                            const py::function& allocate) {
    const cuda::Queue queue{device, stream,
                            [&](Index bytes) { return allocate(bytes).cast<std::uintptr_t>(); }};
    kernel(grid, FromPython<Spec>::convert(spec), to_operands(grid, pairs), queue);
  });
}

}  // namespace
}  // namespace fastfuzzy

PYBIND11_MODULE(_cuda, module) {
  using namespace fastfuzzy;
  bind_grid(module);
  bind(module, "pmean_forward", cuda::pmean_forward);
  bind(module, "pmean_backward", cuda::pmean_backward);
  bind(module, "connective_forward", cuda::connective_forward);
  bind(module, "connective_backward", cuda::connective_backward);
  bind(module, "connective_backward_sum", cuda::connective_backward_sum);
  module.def("problem", cuda::problem);
  module.attr("runtime_version") = cuda::runtime_version();
}
