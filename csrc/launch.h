// What Python hands to a kernel. fastfuzzy/_backends/grid.py has the same Grid.
#pragma once

#include <cstdint>
#include <vector>

namespace fastfuzzy {

using Index = std::int64_t;

enum class DType { kFloat32, kFloat64, kFloat16, kBFloat16, kBool, kInt64, kInt32 };

constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 || dtype == DType::kInt64   ? 8
         : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4
         : dtype == DType::kBool                              ? 1
                                                              : 2;
}

// A tensor's first element. `data` is null for an absent mask or an unwanted gradient.
struct Operand {
  void* data;
  DType dtype;
};
using Operands = std::vector<Operand>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// An index space: `kept` axes that number the rows, then at least one axis that runs along a row.
struct Grid {
  std::vector<Index> sizes;
  int kept;
  std::vector<std::vector<Index>> strides;  // [operand][axis], in elements
  std::vector<int> fastest_first;           // the axes in memory order

  int rank() const { return static_cast<int>(sizes.size()); }
  Index rows() const { return count(0, kept); }
  Index elements() const { return count(0, rank()); }
  Index count(int first_axis, int end_axis) const {
    Index product = 1;
    for (int axis = first_axis; axis < end_axis; ++axis) product *= sizes[axis];
    return product;
  }
};

struct PMean {
  double p;
  double eps;
  bool flip_input;   // aggregate 1 - u
  bool flip_output;  // return 1 - R
  double empty;      // the result of a row with no elements
};

// The state holds three planes of one value a row: m, s and n.
enum PMeanOperand { kMask, kState, kResult, kInput };
enum PMeanBackwardOperand { kResultGradient = kResult, kInputGradient = kInput + 1 };

enum class ConnectiveKind { kAnd, kOr, kReichenbach, kGoguen, kEquiv };

struct Connective {
  ConnectiveKind kind;
  double eps;
};

enum ConnectiveOperand { kLeft, kRight, kOut, kIncoming = kOut, kLeftGradient, kRightGradient };

}  // namespace fastfuzzy
