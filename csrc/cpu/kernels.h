// What the CPU module's binding knows of the kernels.
#pragma once

#include <memory>

#include "cpu/team.h"
#include "launch.h"

namespace fastfuzzy {

// fastfuzzy/_ir/ops.py says what each op computes, and names its arguments and parameters.
enum class Op {
  kLoad,
  kConstant,
  kP,
  kNot,
  kLo,
  kAnd,
  kOr,
  kPull,
  kMinimum,
  kMaximum,
  kResiduum,
  kGate,
  kAndLuk,
  kOrLuk,
  kSumGate,
  kGoguen,
  kGoguenPull,
  kSigmoid,
  kLogSigmoid,
  kLog,
  kExp,
  kWeight,
  kPower,
  kLogRatio,
  kAdd,
  kMultiply,
  kDivide,
  kSelect,
  kEmit,  // no op of a program: it delivers an output
};

struct Step {
  Op op;
  std::vector<int> arguments;  // earlier steps
  std::vector<double> parameters;
};

// fastfuzzy/_ir/program.py has the same Reducer.
struct Reducer {
  enum Kind { kSum, kPowerMean, kMaximum, kMinimum, kExpOfMean } kind;
  double eps, offset;
  bool complemented;
  double empty;

  bool has_state() const { return kind != kSum; }
};

// Its operands are the mask, the reducer's state, the outputs, and then one for each load.
struct Program {
  std::vector<Step> steps;
  std::vector<int> outputs;  // the step that each one reduces
  Reducer reducer;
  bool in_double;

  int first_output() const { return reducer.has_state() ? kResult : kMask + 1; }
  int first_load() const { return first_output() + static_cast<int>(outputs.size()); }
};

// A program on one grid. Several threads may run it at once.
struct Kernel {
  virtual ~Kernel() = default;
  virtual void run(const Operands& operands, double p, Team& team) const = 0;
};

std::unique_ptr<Kernel> prepare(const Program& program, const Grid& grid);
bool in_unit_range(const Operand& contiguous, Index count, Team& team);

}  // namespace fastfuzzy
