// The outputs of a program that has no state: each is stored, or summed over the axes it lacks.
#pragma once

#include <cstdlib>
#include <new>

#include "cpu/interpreter.h"

namespace fastfuzzy {

// Threads take slices of one axis of the walk. They share the totals of an output that has this
// axis, and each slice keeps its own for the other outputs.
struct Slicing {
  int axis = 0;
  Index slices = 1;
};

class Totals {
 public:
  // `elements` has the size of each operand that is summed, and 0 for the others.
  Totals(const Walk& walk, const std::vector<Index>& elements, int threads)
      : walk_(walk), elements_(elements), starts_(elements.size()) {
    slicing_ = choose_slicing(threads);
    Index total = 0;
    for (int operand = 0; operand < count(); ++operand) {
      starts_[operand] = total;
      total += copies(operand) * pitch(operand);
    }
    memory_.reset(static_cast<double*>(std::calloc(total + kLine, sizeof(double))));
    if (!memory_) throw std::bad_alloc();
    // A vector that straddles two cache lines takes twice as long.
    const Index skipped =
        -(reinterpret_cast<std::uintptr_t>(memory_.get()) / sizeof(double)) % kLine;
    for (Index& start : starts_) start += skipped;
    advise_huge_pages(memory_.get(), total * Index{sizeof(double)});
  }

  Slicing slicing() const { return slicing_; }

  // For each operand, and null where there is nothing to sum.
  std::vector<double*> of(Index slice) const {
    std::vector<double*> found(count());
    for (int operand = 0; operand < count(); ++operand) {
      if (!elements_[operand]) continue;
      found[operand] = memory_.get() + starts_[operand] + slice % copies(operand) * pitch(operand);
    }
    return found;
  }

  // Adds the slices' totals in order, and rounds them into the outputs.
  template <class T>
  void deliver(const Operands& operands, Team& team) const {
    for (int operand = 0; operand < count(); ++operand) {
      const Index elements = elements_[operand], stride = pitch(operand), parts = copies(operand);
      if (!elements) continue;
      prepare_output(operands[operand], elements);
      const auto deliver_runs = [&](Index first_run, Index end_run) {
        Buffer<T> rounded;
        for (Index offset = first_run * kMaxRun; offset < end_run * kMaxRun; offset += kMaxRun) {
          const int length = static_cast<int>(std::min<Index>(kMaxRun, elements - offset));
          double* sums = memory_.get() + starts_[operand] + offset;
          for (Index part = 1; part < parts; ++part) {
            for (int i = 0; i < length; ++i) sums[i] += sums[part * stride + i];
          }
          convert<double, T>(sums, rounded, length);
          write_run<T>(operands[operand], {offset, 1, length}, rounded);
        }
      };
      parallel_ranges(ceil_div(elements, kMaxRun), elements * parts, team, deliver_runs);
    }
  }

 private:
  static constexpr Index kMaxSlices = 256;
  static constexpr Index kLine = 8;  // totals in a cache line
  // How many totals all slices may keep for themselves: for steady bits, and for speed.
  static constexpr Index kCheapTotals = Index{1} << 19, kMaxTotals = Index{1} << 25;

  struct Free {
    void operator()(double* memory) const { std::free(memory); }
  };

  int count() const { return static_cast<int>(elements_.size()); }
  Index copies(int operand) const {
    return walk_.stride(slicing_.axis, operand) ? 1 : slicing_.slices;
  }
  // A cache line apart, so that threads do not contend for small outputs.
  Index pitch(int operand) const {
    return elements_[operand] ? (ceil_div(elements_[operand], kLine) + 1) * kLine : 0;
  }

  // Where the slices' own totals are cheap, the slices do not depend on the number of threads, and
  // so neither do the bits of a result. Otherwise each thread takes one.
  Slicing choose_slicing(int threads) const {
    const Index worthwhile = std::clamp<Index>(walk_.elements / kElementsPerThread, 1, kMaxSlices);
    Slicing steady, per_thread;
    Index least_own = 0;
    for (int axis = 0; axis < static_cast<int>(walk_.sizes.size()) && worthwhile > 1; ++axis) {
      if (walk_.tile_depth && axis + 1 == static_cast<int>(walk_.sizes.size())) break;
      Index own = 1;
      for (int operand = 0; operand < count(); ++operand) {
        if (!walk_.stride(axis, operand)) own += elements_[operand];
      }
      const Index size =
          axis == walk_.run_axis ? walk_.run_axis_size / walk_.run : walk_.sizes[axis];
      const Index cheap = std::min({worthwhile, size, kCheapTotals / own});
      if (cheap > steady.slices) steady = {axis, cheap};

      // A slice holds enough of the axis that a remainder hardly unbalances it.
      const Index pieces = axis == walk_.run_axis || size % threads == 0 ? size : size / 2;
      const Index affordable = std::max<Index>(2, kMaxTotals / own);
      const Index offered = std::min({Index{threads}, worthwhile, pieces, affordable});
      if (offered > per_thread.slices || (offered == per_thread.slices && own < least_own)) {
        per_thread = {axis, offered}, least_own = own;
      }
    }
    return steady.slices >= std::min<Index>(worthwhile, 8 * threads) ? steady : per_thread;
  }

  const Walk& walk_;
  const std::vector<Index>& elements_;
  std::vector<Index> starts_;
  Slicing slicing_;
  std::unique_ptr<double, Free> memory_;
};

template <class T>
class SumKernel : public Kernel {
 public:
  SumKernel(const Program& program, const Grid& grid)
      : walk_(grid, run_length_for(program)),
        listing_(program, walk_, kLanes<T>),
        summed_(program.first_load()) {
    for (int output = program.first_output(); output < program.first_load(); ++output) {
      if (walk_.is_stored(output)) {
        stored_.push_back(output);
        continue;
      }
      summed_[output] = 1;
      for (int axis = 0; axis < grid.rank(); ++axis) {
        if (grid.strides[output][axis]) summed_[output] *= grid.sizes[axis];
      }
      sums_.push_back(output);
    }
  }

  void run(const Operands& operands, double p, Team& team) const override {
    for (const int output : stored_) prepare_output(operands[output], walk_.elements);
    const Call call{walk_, listing_, operands, p, team};
    sums_.empty() ? store_in_tasks(call) : sum_in_slices(call);
  }

 private:
  void store_in_tasks(const Call& call) const {
    for_each_task(walk_, call.team, [&] {
      return [&, interpreter = Interpreter<T>(call)](Cursor& cursor, Task task) mutable {
        for (Index run = 0; run < task.runs; ++run, cursor.advance()) {
          interpreter.emit_run(cursor);
        }
      };
    });
  }

  void sum_in_slices(const Call& call) const {
    const Totals totals(walk_, summed_, call.team.threads);
    const Slicing slicing = totals.slicing();
    parallel_ranges(slicing.slices, walk_.elements, call.team, [&](Index begin, Index end) {
      Interpreter<T> interpreter(call);
      std::vector<std::optional<Sums<T>>> held(summed_.size());
      std::vector<Sums<T>*> sums(summed_.size());
      for (const int output : sums_) {
        sums[output] = &held[output].emplace(waits_in_float(output, slicing) * summed_[output]);
      }
      for (Index slice = begin; slice < end; ++slice) {
        const Walk part = walk_.slice(slicing.axis, slice, slicing.slices);
        const std::vector<double*> targets = totals.of(slice);
        for (const int output : sums_) sums[output]->begin(targets[output]);
        Cursor cursor(part);
        cursor.seek(0);
        for (Index run = 0; run < part.groups * part.depth; ++run, cursor.advance()) {
          interpreter.emit_run(cursor, sums.data());
        }
        for (const int output : sums_) sums[output]->end();
      }
    });
    totals.deliver<T>(call.operands, call.team);
  }

  // Only if a slice comes back to each place often, and the floats can stay in the cache.
  bool waits_in_float(int output, Slicing slicing) const {
    const Index sharers = walk_.stride(slicing.axis, output) ? 1 : slicing.slices;
    return sizeof(T) < sizeof(double) && walk_.steps[output] == 1 &&
           summed_[output] <= kMostWaiting && walk_.elements / sharers >= 8 * summed_[output];
  }

  static constexpr Index kMostWaiting = 1 << 20;

  Walk walk_;
  Listing listing_;
  std::vector<int> stored_, sums_;
  std::vector<Index> summed_;  // by operand
};

}  // namespace fastfuzzy
