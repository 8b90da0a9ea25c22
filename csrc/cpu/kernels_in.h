// Every kernel of one arithmetic, for float32.cpp and float64.cpp.
#pragma once

#include "cpu/clauses.h"
#include "cpu/counts.h"
#include "cpu/folds.h"
#include "cpu/kernels.h"
#include "cpu/panels.h"
#include "cpu/pmean.h"
#include "cpu/sparse.h"
#include "cpu/sums.h"

namespace fastfuzzy {

template <class T>
std::unique_ptr<Kernel> KernelsIn<T>::dense(const Program& program, const Grid& grid) {
  if (program.counts) return count_kernel<T>(program, grid);
  switch (program.reducer.kind) {
    case Reducer::kPowerMean:
      return std::make_unique<PMeanKernel<T>>(program, grid);
    case Reducer::kMaximum:
    case Reducer::kMinimum:
      return std::make_unique<FoldKernel<T, Extreme<T>>>(program, grid);
    case Reducer::kExpOfMean:
      return std::make_unique<FoldKernel<T, ExpOfMean<T>>>(program, grid);
    case Reducer::kLogSum:
      return std::make_unique<FoldKernel<T, LogSum<T>>>(program, grid);
    case Reducer::kSum:
      break;
  }
  return std::make_unique<SumKernel<T>>(program, grid);
}

template <class T>
std::unique_ptr<SparseKernel> KernelsIn<T>::sparse(const Program& program, const Sweep& sweep) {
  return std::make_unique<SweepKernel<T>>(program, sweep);
}

template <class T>
std::unique_ptr<PanelKernel> KernelsIn<T>::panels(const Program& program, const Panels& panels) {
  return std::make_unique<PanelsIn<T>>(program, panels);
}

template <class T>
void KernelsIn<T>::clauses(const Clauses& clauses, const ClauseOperands& operands, Team& team) {
  run_clauses_in<T>(clauses, operands, team);
}

}  // namespace fastfuzzy
