// Compiled once for each instruction set, with FF_TARGET naming it.
#include "cpu/kernels.h"

#include "cpu/pmean.h"
#include "cpu/sums.h"

namespace fastfuzzy::FF_TARGET {
namespace {

template <class T>
std::unique_ptr<Kernel> prepare_in(const Program& program, const Grid& grid) {
  if (program.mean) return std::make_unique<PMeanKernel<T>>(program, grid);
  return std::make_unique<SumKernel<T>>(program, grid);
}

std::unique_ptr<Kernel> prepare(const Program& program, const Grid& grid) {
  return program.in_double ? prepare_in<double>(program, grid) : prepare_in<float>(program, grid);
}

template <class T>
bool in_unit_range_of(const Operand& values, Index count, Team& team) {
  std::atomic<bool> inside = true;
  parallel_ranges(ceil_div(count, kMaxRun), count, team, [&](Index first_run, Index end_run) {
    Buffer<T> buffer;
    Flags<T> all = Vec<T>{} == T(0);
    for (Index offset = first_run * kMaxRun; offset < end_run * kMaxRun; offset += kMaxRun) {
      const int length = static_cast<int>(std::min<Index>(kMaxRun, count - offset));
      const T* run = read_run<T>(values, {offset, 1, length}, buffer);
#pragma GCC unroll 4
      for (int i = 0; i < length; i += kLanes<T>) {
        all &= (load(run + i) >= T(0)) & (load(run + i) <= T(1));
      }
    }
    if (!fold(all, [](auto a, auto b) { return a & b; })) inside = false;
  });
  return inside;
}

bool in_unit_range(const Operand& values, Index count, Team& team) {
  return values.dtype == DType::kFloat64 ? in_unit_range_of<double>(values, count, team)
                                         : in_unit_range_of<float>(values, count, team);
}

}  // namespace

const InstructionSet kernels = {prepare, in_unit_range};

}  // namespace fastfuzzy::FF_TARGET
