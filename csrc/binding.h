// What the bindings of the CPU and CUDA modules share. Neither links torch, so one binary
// serves every torch version.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "launch.h"

namespace fastfuzzy {

namespace py = pybind11;

inline void bind_grid(py::module_& module) {
  py::class_<Grid>(module, "Grid", py::module_local())
      .def(py::init<std::vector<Index>, int, std::vector<std::vector<Index>>, std::vector<int>>());
}

}  // namespace fastfuzzy
