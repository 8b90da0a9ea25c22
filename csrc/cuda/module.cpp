// fastfuzzy._cuda
#include "binding.h"
#include "cuda/kernels.h"

namespace fastfuzzy {
namespace {

using PyOperands = std::vector<std::pair<std::uintptr_t, int>>;

Operands to_operands(const Grid& grid, const PyOperands& pairs) {
  if (pairs.size() != grid.strides.size()) throw py::value_error("operands do not match the grid");
  Operands operands;
  operands.reserve(pairs.size());
  for (const auto& [address, dtype] : pairs) {
    operands.push_back({reinterpret_cast<void*>(address), static_cast<DType>(dtype)});
  }
  return operands;
}

template <class Spec>
struct FromPython;

template <>
struct FromPython<PMean> {
  using Tuple = std::tuple<double, double, bool, bool, double>;
  static PMean convert(const Tuple& fields) {
    const auto& [p, eps, flip_input, flip_output, empty] = fields;
    return {p, eps, flip_input, flip_output, empty};
  }
};

template <>
struct FromPython<Connective> {
  using Tuple = std::tuple<int, double>;
  static Connective convert(const Tuple& fields) {
    return {static_cast<ConnectiveKind>(std::get<0>(fields)), std::get<1>(fields)};
  }
};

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
