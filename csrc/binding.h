// Conversions from Python that the CPU and CUDA modules share. Neither links torch, so one binary
// serves every torch version.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "launch.h"

namespace fastfuzzy {

namespace py = pybind11;

using PyOperands = std::vector<std::pair<std::uintptr_t, int>>;

inline Operands to_operands(const Grid& grid, const PyOperands& pairs) {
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

inline void bind_grid(py::module_& module) {
  py::class_<Grid>(module, "Grid", py::module_local())
      .def(py::init<std::vector<Index>, int, std::vector<std::vector<Index>>, std::vector<int>>());
}

}  // namespace fastfuzzy
