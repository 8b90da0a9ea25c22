// A list of launches that runs with no Python in between. fastfuzzy/_runtime/recorder.py writes it.
//
// A Tape knows no sizes: each of its values has those of earlier values. Binding it to the layouts
// of its inputs gives a Replay, and proves that every access stays inside its tensor.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <tuple>

#include "cpu/dims.h"
#include "cpu/kernels.h"

namespace fastfuzzy {

// A few microseconds repay neither more threads nor letting go of the GIL.
constexpr Index kShortCall = 4096;

struct Layout {
  Dims sizes, strides;
};

// The inputs do not have sizes that the tape can serve.
struct Misfit {};

struct Replay {
  // Where its values lie: these three, then the inputs, and then the results.
  enum Buffer { kAbsolute, kArena, kKeptArena, kFirstInput };
  using Buffers = std::vector<char*>;
  struct Result {
    Layout layout;
    DType dtype;
  };

  // Each returns false if it finds a value outside [0, 1].
  std::vector<std::function<bool(const Buffers&, Team&)>> actions;
  std::vector<Result> results;
  Index arena_bytes = 0, points = 0;
  int inputs = 0;

  bool run(const Buffers& buffers, Team& team) const;
};

struct Binder;

class Tape {
 public:
  using Slot = int;  // the number of a value
  // A value and one of its dimensions, or no value and a fixed size.
  using Size = std::pair<std::optional<Slot>, Index>;
  // fastfuzzy/_logic/windows.py has the same Cut.
  using Cut = std::tuple<std::optional<int>, Index, Index, bool>;
  // A value, the grid's axis for each of its dimensions, and the plane if it is a state.
  using Access = std::tuple<Slot, std::vector<std::optional<int>>, std::optional<int>>;

  Slot input(int dtype);
  Slot constant(std::uintptr_t address, int dtype, const std::vector<Index>& sizes);
  Slot allocate(int dtype, std::vector<Size> sizes, std::vector<int> fastest_first);
  Slot view(Slot of, std::vector<Cut> window, std::vector<Size> sizes);

  void launch(Program program, std::vector<Size> sizes, std::vector<int> order,
              std::optional<std::vector<int>> along_rows,
              std::vector<std::optional<Access>> operands, std::optional<int> p);
  // The indices stand for the first dimensions of the source, or if it adds, of the target. They
  // are clamped to those. They and the other side must be contiguous, unless they are vectors.
  void move(Slot target, Slot source, bool adds, std::vector<Slot> indices);
  void zero(Slot target);
  void count(Slot target);
  void length(Slot target, Slot extent);
  // All three are contiguous integers of one shape.
  void arithmetic(Slot target, const std::string& symbol, Slot left, Slot right);
  void mark(Slot mask, Slot tuples);
  void verify(Slot values);

  // These allocations become tensors of their own, in this order.
  void deliver(const std::vector<Slot>& results);
  // A tape for backward. It has this one's values, and reads its arena where that was kept.
  Tape sequel() const;

  std::optional<Replay> bind(const std::vector<Layout>& inputs, const std::vector<double>& p) const;

 private:
  using Command = std::function<void(Binder&)>;
  Slot add_value(Command command);

  std::vector<Command> commands_;
  std::vector<Slot> results_, earlier_results_;
  std::size_t earlier_commands_ = 0;
  Slot values_ = 0;
};

}  // namespace fastfuzzy
