// The extremes, the exp of a mean and the log of a sum. Each folds a row's values into a tally,
// lane by lane at first.
#pragma once

#include "cpu/interpreter.h"

namespace fastfuzzy {

template <class V>
struct Tally {
  V value, n;
};

enum Plane { kScale, kTotal, kCount };

template <class Fold, class V>
FF_INLINE Tally<double> lane_by_lane(Tally<V> lanes) {
  Tally<double> merged{Fold::kStart, 0};
  for (std::size_t lane = 0; lane < sizeof(V) / sizeof(lanes.n[0]); ++lane) {
    merged = Fold::merge(merged, {lanes.value[lane], lanes.n[lane]});
  }
  return merged;
}

// The largest of sign times each value, and how many tie for it.
template <class T>
struct Extreme {
  using V = Vec<T>;
  static constexpr T kStart = -std::numeric_limits<T>::infinity();
  static constexpr int kChain = 1 << 20;  // so many can be counted in T
  static constexpr Plane kOfValue = kScale, kOfN = kCount, kUnused = kTotal;

  T sign;

  explicit Extreme(const Reducer& reducer) : sign(reducer.kind == Reducer::kMinimum ? -1 : 1) {}

  // `counts` is 1 or 0.
  static FF_INLINE Tally<V> add(Tally<V> tally, V u, V counts) {
    return merge(tally, {counts != T(0) ? u : splat<V>(kStart), counts});
  }

  // A NaN wins, and stays.
  template <class U>
  static FF_INLINE Tally<U> merge(Tally<U> a, Tally<U> b) {
    const U value = maximum(a.value, b.value);
    return {value, (a.value < value ? U{} : a.n) + (b.value < value ? U{} : b.n)};
  }

  static FF_INLINE Tally<double> of_lanes(Tally<V> lanes) { return lane_by_lane<Extreme>(lanes); }

  static FF_INLINE V result(const Reducer& reducer, V m, V) {
    return T(1 - reducer.eps) * (reducer.complemented ? T(1) - m : m) + T(reducer.offset);
  }
};

// The sum of the values, and their number.
template <class T>
struct ExpOfMean {
  using V = Vec<T>;
  static constexpr T kStart = 0;
  static constexpr int kChain = fastfuzzy::kChain;
  static constexpr Plane kOfValue = kTotal, kOfN = kCount, kUnused = kScale;
  static constexpr T sign = 1;

  explicit ExpOfMean(const Reducer&) {}

  static FF_INLINE Tally<V> add(Tally<V> tally, V u, V counts) {
    return merge(tally, {counts != T(0) ? u : V{}, counts});
  }

  template <class U>
  static FF_INLINE Tally<U> merge(Tally<U> a, Tally<U> b) {
    return {a.value + b.value, a.n + b.n};
  }

  static FF_INLINE Tally<double> of_lanes(Tally<V> lanes) { return lane_by_lane<ExpOfMean>(lanes); }

  static FF_INLINE V result(const Reducer& reducer, V s, V n) {
    const V mean = Elementary<V>::exp(s / n);
    return reducer.complemented ? T(1) - mean : mean;
  }
};

// The largest of some logarithms, and the sum of their numbers as multiples of the largest.
template <class T>
struct LogSum {
  using V = Vec<T>;
  static constexpr T kStart = -std::numeric_limits<T>::infinity();
  static constexpr int kChain = 256;  // in a logarithm, so long a sum's rounding is no matter
  static constexpr Plane kOfValue = kScale, kOfN = kTotal, kUnused = kCount;
  static constexpr T sign = 1;

  explicit LogSum(const Reducer&) {}

  static FF_INLINE Tally<V> add(Tally<V> tally, V u, V counts) {
    return merge(tally, {counts != T(0) ? u : splat<V>(kStart), counts});
  }

  // A NaN reaches the sum.
  template <class U>
  static FF_INLINE Tally<U> merge(Tally<U> a, Tally<U> b) {
    const auto b_leads = a.value < b.value;
    const U lesser = (b_leads ? a.n : b.n) * lesser_share(a.value, b.value);
    return {larger(a.value, b.value), (b_leads ? b.n : a.n) + lesser};
  }

  static FF_INLINE Tally<double> of_lanes(Tally<V> lanes) {
    const T top = max_lanes(lanes.value);
    return {top, sum_lanes(lanes.n * lesser_share(lanes.value, splat<V>(top)))};
  }

  static FF_INLINE V result(const Reducer&, V m, V s) { return m + Elementary<V>::log(s); }
};

// The tallies of one group's rows, and the way from them to the state and the result.
template <class T, class Fold>
struct RowTallies {
  using V = Vec<T>;

  Buffer<T, kMaxRunAcross> value, n, result;

  RowTallies() {}

  void set(const Tally<double>* totals, int count) {
    for (int i = 0; i < padded<T>(count); ++i) {
      const Tally<double> total = totals[std::min(i, count - 1)];
      value[i] = T(total.value), n[i] = T(total.n);
    }
  }

  FF_FLATTEN void finish(const Operands& operands, const Reducer& reducer, Index rows, Span state,
                         Span target) {
    const auto plane = [&](int number) {
      return Operand{static_cast<T*>(operands[kState].data) + number * rows,
                     operands[kState].dtype};
    };
    const T sign = Fold(reducer).sign;
    for (int i = 0; i < state.length; i += kLanes<T>) {
      const V count = load(&n[i]), found = count == T(0) ? V{} : sign * load(&value[i]);
      store(&value[i], found);
      const V answer = Fold::result(reducer, found, count);
      store(&result[i], count == T(0) ? splat<V>(T(reducer.empty)) : answer);
    }
    write_run<T>(operands[kResult], target, result);
    write_run<T>(plane(Fold::kOfValue), state, value);
    write_run<T>(plane(Fold::kOfN), state, n);
    std::fill_n(value.values, state.length, T(0));
    write_run<T>(plane(Fold::kUnused), state, value);
  }
};

template <class T, class Fold>
class Folder {
  using V = Vec<T>;
  static constexpr int kRunsInChain = 16;
  static constexpr Tally<double> kEmpty{Fold::kStart, 0};

 public:
  Folder(const Call& call, const Reducer& reducer, Index rows, SplitTotals<Tally<double>>& splits)
      : call_(call), reducer_(reducer), rows_(rows), splits_(splits), interpreter_(call) {
    const T sign = Fold(reducer).sign;
    gain_ = call.listing.reduced.negated ? -sign : sign;
    base_ = call.listing.reduced.negated ? sign : 0;
  }

  void operator()(Cursor& cursor, Task task) {
    const Span state = cursor.row_span(kState), result = cursor.row_span(kResult);
    const bool is_split = call_.walk.splits > 1;
    // Short rows need no totals in double.
    if (call_.walk.across && !is_split && task.runs <= Fold::kChain) {
      fold_across(cursor, task.runs);
      return tallies_->finish(call_.operands, reducer_, rows_, state, result);
    }
    Tally<double>* totals = is_split ? splits_.of(task.group, task.split) : totals_.data();
    std::fill_n(totals, state.length, kEmpty);
    for (Index left = task.runs; left > 0;) {
      if (!call_.walk.across) {
        *totals = Fold::merge(*totals, fold_along(cursor, left));
        continue;
      }
      const Index runs = std::min<Index>(left, Fold::kChain);
      fold_across(cursor, runs);
      for (int i = 0; i < state.length; ++i) {
        totals[i] = Fold::merge(totals[i], {tallies_->value[i], tallies_->n[i]});
      }
      left -= runs;
    }
    if (is_split) return;
    tallies_->set(totals, state.length);
    tallies_->finish(call_.operands, reducer_, rows_, state, result);
  }

 private:
  // Calls `body` with a function that adds the run's vector at an index to a tally.
  template <class Body>
  FF_INLINE void with_run(const Cursor& cursor, Body&& body) {
    const auto values = interpreter_.reduced_values(cursor);
    const std::uint8_t* mask = interpreter_.mask(cursor, mask_);
    const bool is_ragged = !call_.walk.across && cursor.length() % kLanes<T>;
    if (!mask && is_ragged) mask = leading_ones(cursor.length());
    with_mask<T>(mask, [&](auto keep) {
      body([=, gain = gain_, base = base_](Tally<V> tally, int i) {
        values.prefetch_next(i);
        return Fold::add(tally, gain * values(i) + base, keep(i, splat<V>(T(1))));
      });
    });
  }

  // Takes as many of the runs that are left as make a chain.
  FF_FLATTEN Tally<double> fold_along(Cursor& cursor, Index& left) {
    constexpr int kStep = kLanes<T>;
    const Tally<V> start{splat<V>(Fold::kStart), V{}};
    Tally<V> total = start;
    for (int run = 0; run < kRunsInChain && left > 0; ++run, --left, cursor.advance()) {
      with_run(cursor, [&, length = cursor.length()](auto add) {
        for (int i = 0; i < length;) {
          const int end = std::min(length, i + 4 * 32 * kStep);
          Tally<V> a = start, b = start, c = start, d = start;  // four chains hide the latency
          for (; i + 3 * kStep < end; i += 4 * kStep) {
            a = add(a, i), b = add(b, i + kStep);
            c = add(c, i + 2 * kStep), d = add(d, i + 3 * kStep);
          }
          for (; i < end; i += kStep) a = add(a, i);
          total = Fold::merge(total, Fold::merge(Fold::merge(a, b), Fold::merge(c, d)));
        }
      });
    }
    return Fold::of_lanes(total);
  }

  FF_FLATTEN void fold_across(Cursor& cursor, Index runs) {
    const int end = padded<T>(cursor.length());
    T *value = tallies_->value, *n = tallies_->n;
    std::fill_n(value, end, Fold::kStart);
    std::fill_n(n, end, T(0));
    for (Index run = 0; run < runs; ++run, cursor.advance()) {
      with_run(cursor, [&](auto add) {
        for (int i = 0; i < end; i += kLanes<T>) {
          const Tally<V> tally = add({load(value + i), load(n + i)}, i);
          store(value + i, tally.value);
          store(n + i, tally.n);
        }
      });
    }
  }

  const Call& call_;
  const Reducer& reducer_;
  Index rows_;
  SplitTotals<Tally<double>>& splits_;
  Interpreter<T> interpreter_;
  T gain_, base_;
  std::unique_ptr<RowTallies<T, Fold>> tallies_ = std::make_unique<RowTallies<T, Fold>>();
  std::vector<Tally<double>> totals_ = std::vector<Tally<double>>(call_.walk.width());
  Buffer<std::uint8_t> mask_;
};

template <class T, class Fold>
class FoldKernel : public Kernel {
 public:
  FoldKernel(const Program& program, const Grid& grid)
      : walk_(grid, run_length_for(program)),
        listing_(program, walk_, kLanes<T>),
        reducer_(program.reducer),
        rows_(grid.rows()) {}

  void run(const Operands& operands, double p, Team& team) const override {
    const Call call{walk_, listing_, operands, p, team};
    prepare_output(operands[kState], 3 * rows_);
    prepare_output(operands[kResult], rows_);
    SplitTotals<Tally<double>> splits(walk_);
    for_each_task(walk_, team, [&] { return Folder<T, Fold>(call, reducer_, rows_, splits); });
    splits.merge(
        team, [](Tally<double> a, Tally<double> b) { return Fold::merge(a, b); },
        [&](const Cursor& cursor, const Tally<double>* merged) {
          RowTallies<T, Fold> tallies;
          const Span state = cursor.row_span(kState);
          tallies.set(merged, state.length);
          tallies.finish(operands, reducer_, rows_, state, cursor.row_span(kResult));
        });
  }

 private:
  Walk walk_;
  Listing listing_;
  Reducer reducer_;
  Index rows_;
};

}  // namespace fastfuzzy
