#include "cpu/kernels.h"

#include "cpu/runs.h"

namespace fastfuzzy {
namespace {

// As unsigned integers, the floats from 0 to 1 are those up to 1's bits, and -0.
template <class Bits>
bool has_bits_within(const void* values, Index count, Bits one, Team& team) {
  constexpr Bits kMinusZero = Bits{1} << (8 * sizeof(Bits) - 1);
  constexpr int kStep = kLanes<Bits>;
  std::atomic<bool> inside = true;
  parallel_ranges(count, count, team, [&](Index i, Index end) {
    const Bits* bits = static_cast<const Bits*>(values);
    Vec<Bits> largest{}, rest{};
    const auto take = [&](Vec<Bits> v) { largest = larger(largest, v == kMinusZero ? 0 : v); };
#pragma GCC unroll 4
    for (; i + kStep <= end; i += kStep) take(load(bits + i));
    std::memcpy(&rest, bits + i, (end - i) * sizeof(Bits));
    take(rest);
    if (max_lanes(largest) > one) inside = false;
  });
  return inside;
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Program& program, const Grid& grid) {
  return program.in_double ? KernelsIn<double>::dense(program, grid)
                           : KernelsIn<float>::dense(program, grid);
}

std::unique_ptr<SparseKernel> prepare(const Program& program, const Sweep& sweep) {
  return program.in_double ? KernelsIn<double>::sparse(program, sweep)
                           : KernelsIn<float>::sparse(program, sweep);
}

std::unique_ptr<PanelKernel> prepare(const Program& program, const Panels& panels) {
  return program.in_double ? KernelsIn<double>::panels(program, panels)
                           : KernelsIn<float>::panels(program, panels);
}

void run_clauses(const Clauses& clauses, const ClauseOperands& operands, Team& team) {
  const bool in_double = operands.table.dtype == DType::kFloat64;
  (in_double ? KernelsIn<double>::clauses : KernelsIn<float>::clauses)(clauses, operands, team);
}

bool in_unit_range(const Operand& values, Index count, Team& team) {
  if (values.dtype == DType::kFloat64) {
    return has_bits_within(values.data, count, bit_cast<std::uint64_t>(1.0), team);
  }
  if (values.dtype == DType::kFloat32) {
    return has_bits_within(values.data, count, bit_cast<std::uint32_t>(1.0f), team);
  }
  const auto one = values.dtype == DType::kFloat16 ? Float16(1.0f).bits : BFloat16(1.0f).bits;
  return has_bits_within(values.data, count, one, team);
}

}  // namespace fastfuzzy
