// The steps of conditions, on runs of integers and of truths. A truth is a byte.
#pragma once

#include "cpu/walk.h"

namespace fastfuzzy {

// fastfuzzy/_ir/conditions.py says what each one computes.
enum class Crisp {
  kNone,
  kRead,
  kInteger,
  kAsInteger,
  kPlus,
  kMinus,
  kTimes,
  kQuotient,
  kRemainder,
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kBoth,
  kEither,
  kOpposite,
};

struct CrispRun {
  const void* values;
  bool uniform;  // one value stands for the whole run
};

// The run where it lies in its tensor, or else in `buffer`.
const void* read_crisp(const Operand& operand, Span span, void* buffer);

// For the ops that have arguments. `out` must not overlap them.
void compute_crisp(Crisp op, CrispRun x, CrispRun y, int length, void* out);

}  // namespace fastfuzzy
