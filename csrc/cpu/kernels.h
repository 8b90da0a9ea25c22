// What the CPU module's binding knows of the kernels.
#pragma once

#include <memory>
#include <optional>

#include "cpu/conditions.h"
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
  kLogOfPair,
  kExp,
  kNotExp,
  kLogAdd,
  kLogOr,
  kLogNot,
  kRatio,
  kWeight,
  kPower,
  kLogRatio,
  kAdd,
  kMultiply,
  kDivide,
  kPow,
  kSelect,
  kHolds,
  kCrisp,  // a step of a condition
  kGuard,  // it makes the run's mask from a condition
  kEmit,   // no op of a program: it delivers an output
};

struct Step {
  Op op;
  std::vector<int> arguments;  // earlier steps
  std::vector<double> parameters;
  Crisp crisp;
};

// fastfuzzy/_ir/program.py has the same Reducer.
struct Reducer {
  enum Kind { kSum, kPowerMean, kMaximum, kMinimum, kExpOfMean, kLogSum } kind;
  double eps, offset;
  bool complemented;
  double empty;

  bool has_state() const { return kind != kSum; }
};

// The Tally of fastfuzzy/_ir/program.py, and which operands it has.
struct Counts {
  int number;
  bool holds_below, holds_at, holds_above, in_logs;
  bool has_falsities;
  bool by_truth, by_falsity;  // the gradients that come in, if it is a gradient

  bool is_gradient() const { return by_truth || by_falsity; }
};

// Its operands are the mask, the reducer's state, the outputs, and then one for each load.
// The conditions' steps come first, and so do the operands that they read.
struct Program {
  std::vector<Step> steps;
  std::vector<int> outputs;  // the step that each one reduces
  Reducer reducer;
  bool in_double;
  bool keeps_ties;  // swapped operands must round alike
  std::optional<Counts> counts;

  int first_output() const { return reducer.has_state() ? kResult : kMask + 1; }
  int first_load() const { return first_output() + static_cast<int>(outputs.size()); }
  int first_float_load() const {
    const auto reads = [](const Step& step) { return step.crisp == Crisp::kRead; };
    return first_load() + static_cast<int>(std::count_if(steps.begin(), steps.end(), reads));
  }
};

// A program on one grid. Several threads may run it at once.
struct Kernel {
  virtual ~Kernel() = default;
  virtual void run(const Operands& operands, double p, Team& team) const = 0;
};

constexpr double kNoPeak = -0x1p127;  // of no values

// Tuples in segments: fastfuzzy/_sparse/tuples.py has the same Ordering.
struct Segments {
  const std::int32_t* columns;
  Index tuples;
  const Index* starts;
  Index count;

  const std::int32_t* column(int number) const { return columns + number * tuples; }
};

// fastfuzzy/_backends/sparse.py has the same Sweep.
struct Sweep {
  struct Gather {
    int column;
    Index stride;
  };
  Grid dense;
  std::vector<std::vector<Gather>> gathers;  // by operand
  std::vector<Index> extents;                // by operand
  bool finds_peaks;                          // in place of sums
};

// It fills each output where there is a segment.
struct SparseKernel {
  virtual ~SparseKernel() = default;
  virtual void run(const Operands& operands, const Segments& segments, double p,
                   Team& team) const = 0;
};

// fastfuzzy/_backends/panels.py has the same Panels.
struct Panels {
  enum Fold { kSum, kPeak, kExtreme };
  static constexpr int kNarrowest = 16, kWidest = 256;  // bytes in a line
  // An operand along its one sparse axis. With no column it has one place.
  struct Table {
    int column;
    Index stride;
    int places;
    int side;  // if not 0, the program reads the sigmoid of this times each value
  };

  Grid dense;                 // lines go along its last axis
  std::vector<Table> tables;  // by operand
  int width;                  // of a line: a power of two
  Fold fold;
  Reducer reducer;  // of an extreme

  double neutral() const { return fold == kPeak ? kNoPeak : 0; }
  double combined(double a, double b) const { return fold == kPeak ? (b > a ? b : a) : a + b; }
};

struct PanelOperands {
  Operands tensors;
  std::vector<bool> adds;  // by operand: whether an output is added to what it holds
  Operand state;
  Index plane_stride;
  Segments tuples;
};

// It fills every output.
struct PanelKernel {
  virtual ~PanelKernel() = default;
  virtual void run(const PanelOperands& operands, double p, Team& team) const = 0;
};

// A clause is a segment of literals. fastfuzzy/_backends/clauses.py has the same ClauseJob.
struct Clauses {
  enum Column { kClause, kLabel, kNegated };
  enum Logic { kProduct, kGodel, kLukasiewicz };

  Segments segments;
  Logic logic;
  double literal_eps;
  bool has_falsities, of_truths;
  Reducer reducer;
  double p;
  Index groups;
  bool keeps_clauses;
  Index rows;  // of the table
  int width;
  Index mask_clauses, mask_rows;
};

// With a gradient to fill, `results` holds the gradient that comes in for them.
struct ClauseOperands {
  Operand mask, table, state, results, gradient;
};

// Each arithmetic is compiled in a file of its own, so that two cores can share the build.
template <class T>
struct KernelsIn {
  static std::unique_ptr<Kernel> dense(const Program& program, const Grid& grid);
  static std::unique_ptr<SparseKernel> sparse(const Program& program, const Sweep& sweep);
  static std::unique_ptr<PanelKernel> panels(const Program& program, const Panels& panels);
  static void clauses(const Clauses& clauses, const ClauseOperands& operands, Team& team);
};

std::unique_ptr<SparseKernel> prepare(const Program& program, const Sweep& sweep);
std::unique_ptr<PanelKernel> prepare(const Program& program, const Panels& panels);
void run_clauses(const Clauses& clauses, const ClauseOperands& operands, Team& team);
std::unique_ptr<Kernel> prepare(const Program& program, const Grid& grid);
bool in_unit_range(const Operand& contiguous, Index count, Team& team);

}  // namespace fastfuzzy
