// The CUDA kernels' entry points. None synchronises; each throws std::runtime_error on failure.
#pragma once

#include <functional>
#include <string>

#include "launch.h"

namespace fastfuzzy::cuda {

struct Queue {
  int device;
  std::uintptr_t stream;
  std::function<std::uintptr_t(Index bytes)> allocate;  // scratch from torch's allocator
};

void pmean_forward(const Grid&, const PMean&, const Operands&, const Queue&);
void pmean_backward(const Grid&, const PMean&, const Operands&, const Queue&);
void connective_forward(const Grid&, const Connective&, const Operands&, const Queue&);
void connective_backward(const Grid&, const Connective&, const Operands&, const Queue&);
void connective_backward_sum(const Grid&, const Connective&, const Operands&, const Queue&);

// Why the kernels cannot run on a device and what to do about it, or nothing if they can.
std::string problem(int device);
std::string runtime_version();

}  // namespace fastfuzzy::cuda
