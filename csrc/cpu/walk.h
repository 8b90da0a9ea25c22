// Cuts a grid into runs and shares them among threads.
//
// A run is a short stretch of one axis, the run axis. Every kernel is a few vector loops over a
// run, so layouts and dtypes are settled here and in runs.h, and nowhere else. When the run axis is
// a kept one, the walk goes *across* rows: each lane belongs to a row of its own.
#pragma once

#include <algorithm>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/team.h"
#include "fuzzy_math.h"

namespace fastfuzzy {

constexpr int kMaxRun = 4096, kMaxRunAcross = 1024;
// Strided runs are shorter, so that their cache lines last until the neighbouring runs want them.
constexpr int kStridedRun = 256;
// Under this length a run's fixed costs outweigh gathering along a longer axis.
constexpr Index kShortAxis = 32;
// Rows up to this length are turned into tiles, if there are enough of them.
constexpr Index kDeepestTile = 128;
constexpr Index kShallowTile = 16;  // up to which a tile of twice the width stays in the cache
constexpr Index kElementsPerThread = 1 << 15, kElementsPerBatch = 1 << 18;

struct Walk {
  int operands, run_axis, run;
  Index run_axis_size;
  std::vector<Index> sizes;    // with the run axis counted in runs
  std::vector<Index> strides;  // [axis][operand]
  std::vector<Index> steps;    // [operand], along the run axis
  std::vector<Index> origins;  // [operand]
  bool across;
  int tile_depth = 0;  // if memory runs along the last axis and the runs do not, its size
  Index elements;
  Index groups = 1;  // a group is one row, or one run's worth of rows
  Index depth = 1;   // runs in a group
  Index splits, runs_per_split;

  explicit Walk(const Grid& grid, int max_run = kMaxRun)
      : operands(static_cast<int>(grid.strides.size())),
        run_axis(choose_run_axis(grid)),
        run(std::min(max_run, longest_run(grid, run_axis))),
        run_axis_size(grid.sizes[run_axis]),
        sizes(grid.sizes),
        origins(operands),
        across(run_axis < grid.kept),
        elements(grid.elements()) {
    sizes[run_axis] = ceil_div(run_axis_size, run);
    strides.reserve(sizes.size() * operands);
    for (int axis = 0; axis < grid.rank(); ++axis) {
      (axis < grid.kept ? groups : depth) *= sizes[axis];
      for (const auto& operand : grid.strides) {
        strides.push_back(operand[axis] * (axis == run_axis ? run : 1));
      }
    }
    const int last = grid.rank() - 1;
    if (run_axis != last && grid.fastest_first[0] == last && sizes[last] <= kDeepestTile) {
      tile_depth = sizes[last] > 1 ? static_cast<int>(sizes[last]) : 0;
    }
    steps.reserve(operands);
    for (const auto& operand : grid.strides) steps.push_back(operand[run_axis]);

    // The splits do not depend on the thread count, so neither do the bits of a result.
    const Index wanted = ceil_div(across ? 64 : 256, groups);
    const Index worthwhile = across ? depth / 256 : elements / groups / kElementsPerThread;
    runs_per_split = ceil_div(depth, std::max<Index>(1, std::min(wanted, worthwhile)));
    if (tile_depth) runs_per_split = ceil_div(runs_per_split, tile_depth) * tile_depth;
    splits = ceil_div(depth, runs_per_split);
  }

  Index stride(int axis, int operand) const { return strides[axis * operands + operand]; }

  // Whether the operand has an element of its own for each point.
  bool is_stored(int operand) const {
    for (int axis = 0; axis < static_cast<int>(sizes.size()); ++axis) {
      const Index size = axis == run_axis ? run_axis_size : sizes[axis];
      if (size > 1 && !stride(axis, operand)) return false;
    }
    return true;
  }

  Index extent(int operand) const {
    Index last = (run_axis_size - 1) * steps[operand];
    for (int axis = 0; axis < static_cast<int>(sizes.size()); ++axis) {
      if (axis != run_axis) last += (sizes[axis] - 1) * stride(axis, operand);
    }
    return last + 1;
  }

  // One of `count` parts along an axis, to be walked whole.
  Walk slice(int axis, Index number, Index count) const {
    const Index first = sizes[axis] * number / count, end = sizes[axis] * (number + 1) / count;
    Walk part = *this;
    part.sizes[axis] = end - first;
    part.groups = 1, part.depth = groups * depth / sizes[axis] * (end - first);
    if (axis == run_axis) part.run_axis_size = std::min(run_axis_size, end * run) - first * run;
    for (int i = 0; i < operands; ++i) part.origins[i] += first * stride(axis, i);
    return part;
  }

  // The most rows in a group.
  int width() const { return across ? static_cast<int>(std::min<Index>(run, run_axis_size)) : 1; }

  static int longest_run(const Grid& grid, int axis) {
    if (axis == grid.fastest_first[0]) return axis < grid.kept ? kMaxRunAcross : kMaxRun;
    return grid.sizes[grid.fastest_first[0]] <= kShallowTile ? 2 * kStridedRun : kStridedRun;
  }

  // A mask cannot be tiled, but is cheap if it runs across the rows or not at all.
  static bool has_many_short_rows(const Grid& grid) {
    const int along = grid.kept, across = along - 1;
    const std::vector<Index>& mask = grid.strides[kMask];
    return grid.rank() == along + 1 && grid.sizes[along] <= kDeepestTile &&
           grid.sizes[across] >= kStridedRun && grid.fastest_first[0] == along &&
           grid.fastest_first[1] == across && mask[across] <= 1;
  }

  static int choose_run_axis(const Grid& grid) {
    int longest = grid.fastest_first[0];
    if (has_many_short_rows(grid)) return grid.kept - 1;
    for (int axis : grid.fastest_first) {
      if (grid.sizes[axis] >= kShortAxis) return axis;
      if (grid.sizes[axis] > grid.sizes[longest]) longest = axis;
    }
    return longest;
  }
};

// Where one operand's part of a run lies, in elements.
struct Span {
  Index offset, step;
  int length;
};

class Cursor {
 public:
  explicit Cursor(const Walk& walk)
      : walk_(walk), digits_(walk.sizes.size()), offsets_(walk.operands) {}

  void seek(Index run_number) {
    offsets_ = walk_.origins;
    moved_ = -1;
    for (int axis = static_cast<int>(digits_.size()) - 1; axis >= 0; --axis) {
      digits_[axis] = 0;
      move(axis, run_number % walk_.sizes[axis]);
      run_number /= walk_.sizes[axis];
    }
  }

  FF_INLINE void advance() {
    for (int axis = static_cast<int>(digits_.size()) - 1; axis >= 0; --axis) {
      if (digits_[axis] + 1 < walk_.sizes[axis]) return move(moved_ = axis, 1);
      if (digits_[axis]) move(axis, -digits_[axis]);
    }
  }

  // The outermost axis along which it last advanced, or -1 after a seek.
  FF_INLINE int moved() const { return moved_; }

  FF_INLINE int length() const {
    const Index rest = walk_.run_axis_size - digits_[walk_.run_axis] * walk_.run;
    return static_cast<int>(std::min<Index>(walk_.run, rest));
  }
  FF_INLINE int place_in_tile() const { return static_cast<int>(digits_.back()); }
  FF_INLINE Index offset(int operand) const { return offsets_[operand]; }
  FF_INLINE Span span(int operand) const {
    return {offsets_[operand], walk_.steps[operand], length()};
  }
  // For an operand with one value a row.
  FF_INLINE Span row_span(int operand) const {
    return {offsets_[operand], walk_.steps[operand], walk_.across ? length() : 1};
  }

 private:
  FF_INLINE void move(int axis, Index distance) {
    digits_[axis] += distance;
    const Index* strides = &walk_.strides[axis * walk_.operands];
    for (int i = 0; i < walk_.operands; ++i) offsets_[i] += distance * strides[i];
  }

  const Walk& walk_;
  std::vector<Index> digits_, offsets_;
  int moved_ = -1;
};

// Calls body(begin, end) on as many threads as `elements` repay, each with its share of [0, count).
template <class Body>
void parallel_ranges(Index count, [[maybe_unused]] Index elements, [[maybe_unused]] Team& team,
                     Body&& body) {
#ifdef _OPENMP
  const int threads =
      static_cast<int>(std::min<Index>(elements / kElementsPerThread, team.threads));
  if (threads > 1 && count > 1) {
    std::exception_ptr failure;  // one that left the region would end the process
    std::atomic<int> working = 0;
#pragma omp parallel num_threads(threads)
    {
      const Index members = omp_get_num_threads(), member = omp_get_thread_num();
      // Rounded up, so that the calling thread always has a share in which to watch for Ctrl-C.
      const Index begin = ceil_div(count * member, members),
                  end = ceil_div(count * (member + 1), members);
      const auto guarded = [&](auto work) {
        try {
          work();
        } catch (...) {
#pragma omp critical
          failure = std::current_exception();
        }
      };
      ++working;
      if (begin < end) guarded([&] { body(begin, end); });
      --working;
      guarded([&] { team.wait_until_zero(working); });
    }
    if (failure) std::rethrow_exception(failure);
    return;
  }
#endif
  body(Index{0}, count);
}

// One split of one group.
struct Task {
  Index group, split, runs;
};

// One thread's share of the batches. Threads that have finished take over its far end.
class alignas(64) Share {
 public:
  void reset(Index begin, Index end) { begin_ = begin, end_ = end; }

  // -1 once all are taken.
  Index take(bool is_owner) {
    if (taken_++ >= end_ - begin_) return -1;
    return is_owner ? begin_ + by_owner_++ : end_ - ++by_others_;
  }

 private:
  Index begin_, end_, by_owner_ = 0;
  std::atomic<Index> taken_ = 0, by_others_ = 0;
};

// Each thread makes a worker and calls worker(cursor, task), which must advance `task.runs` times.
template <class MakeWorker>
void for_each_task(const Walk& walk, Team& team, MakeWorker&& make_worker) {
  const Index tasks = walk.groups * walk.splits;
  const Index wanted = std::min(kElementsPerBatch, ceil_div(walk.elements, 8 * team.threads));
  const Index batch = ceil_div(std::max(wanted, kElementsPerThread), walk.elements / tasks);
  const Index batches = ceil_div(tasks, batch), count = std::min<Index>(batches, team.threads);
  std::vector<Share> shares(count);
  for (Index i = 0; i < count; ++i) shares[i].reset(batches * i / count, batches * (i + 1) / count);

  parallel_ranges(count, walk.elements, team, [&](Index first_share, Index end_share) {
    auto worker = make_worker();
    Cursor cursor(walk);
    const auto run_batch = [&](Index number) {
      const Index first = number * batch, end = std::min(tasks, first + batch);
      Index group = first % walk.groups, split = first / walk.groups;
      for (Index task = first; task < end; ++task) {
        const Index first_run = split * walk.runs_per_split;
        if (task == first || walk.splits > 1) cursor.seek(group * walk.depth + first_run);
        worker(cursor, Task{group, split, std::min(walk.runs_per_split, walk.depth - first_run)});
        if (++group == walk.groups) group = 0, ++split;
      }
    };
    for (Index i = first_share; i < first_share + count; ++i) {
      const bool is_own = i < end_share;
      Share& share = shares[i % count];
      for (Index number; (number = share.take(is_own)) >= 0;) run_batch(number);
    }
  });
}

// The partial results of a split reduction, and its second stage.
template <class Total>
class SplitTotals {
 public:
  explicit SplitTotals(const Walk& walk)
      : walk_(walk), totals_(walk.splits > 1 ? walk.groups * walk.splits * walk.width() : 0) {}

  Total* of(Index group, Index split) {
    return &totals_[(group * walk_.splits + split) * walk_.width()];
  }

  // Merges each row's splits in order, then calls finish(cursor, totals) for each group.
  template <class Merge, class Finish>
  void merge(Team& team, Merge merge, Finish finish) {
    if (totals_.empty()) return;
    const Index work = static_cast<Index>(totals_.size()) * 16;
    parallel_ranges(walk_.groups, work, team, [&](Index begin, Index end) {
      Cursor cursor(walk_);
      for (Index group = begin; group < end; ++group) {
        Total* merged = of(group, 0);
        for (Index split = 1; split < walk_.splits; ++split) {
          std::transform(merged, merged + walk_.width(), of(group, split), merged, merge);
        }
        cursor.seek(group * walk_.depth);
        finish(cursor, merged);
      }
    });
  }

 private:
  const Walk& walk_;
  std::vector<Total> totals_;
};

}  // namespace fastfuzzy
