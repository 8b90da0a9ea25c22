// The p-mean of a program's output: along the rows, or across them.
#pragma once

#include <memory>

#include "cpu/interpreter.h"
#include "cpu/short_rows.h"

namespace fastfuzzy {

template <class T>
struct PMeanCall : Call {
  PowerMean<T> mean;
  Index rows;

  // For p under 1 the root magnifies the rounding of s, so both are taken in double.
  bool needs_double() const { return mean.p.value < 1; }

  // 0 for m, 1 for s and 2 for n.
  Operand plane(int number) const {
    return {static_cast<T*>(operands[kState].data) + number * rows, operands[kState].dtype};
  }

  // `row` counts along the spans.
  void finish_row(Span state, Span result, Moments<T> total, int row = 0) const {
    T* planes = static_cast<T*>(operands[kState].data) + state.offset + row * state.step;
    const T m = planes[0] = total.m, s = planes[rows] = T(total.s),
            n = planes[2 * rows] = T(total.n);
    const T value = needs_double() ? T(mean.template result<double>(m, total.s, double(total.n)))
                                   : mean.result(m, s, n);
    write_run(operands[kResult], {result.offset + row * result.step, 0, 1}, &value);
  }
};

template <class T>
FF_INLINE void add_lanes(double* sums, Vec<T> values) {
  for (int lane = 0; lane < kLanes<T>; ++lane) sums[lane] += values[lane];
}

// Along rows. Each run is read once for its maximum, then summed from the cache.
template <class T>
class RowReducer {
  using V = Vec<T>;

 public:
  RowReducer(const PMeanCall<T>& call, SplitTotals<Moments<T>>& totals)
      : call_(call), totals_(totals), interpreter_(call) {}

  FF_FLATTEN void operator()(Cursor& cursor, Task task) {
    const Span state = cursor.row_span(kState), result = cursor.row_span(kResult);
    Moments<T> total{};
    const bool is_added = with_fixed_power(call_.mean.p, [&](auto power) {
      if (add_unscaled(cursor, task.runs, power, total)) return true;
      cursor.seek(task.group * call_.walk.depth + task.split * call_.walk.runs_per_split);
      return false;
    });
    for (Index run = 0; run < task.runs && !is_added; ++run, cursor.advance()) {
      add_scaled(values_of(cursor), cursor, total);
    }
    if (call_.walk.splits > 1) {
      *totals_.of(task.group, task.split) = total;
    } else {
      call_.finish_row(state, result, total);
    }
  }

 private:
  using Reduced = typename Interpreter<T>::Reduced;

  FF_INLINE Reduced values_of(const Cursor& cursor) {
    const Operand* halves = interpreter_.unconverted_input();
    if (!halves) return interpreter_.reduced_values(cursor);
    copy_in<T>(*halves, cursor.span(call_.listing.lone_input), terms_, cursor.length());
    return {terms_, reinterpret_cast<std::uintptr_t>(terms_.values), false};
  }

  // It counts the run's points, and leaves out the lanes past a ragged end.
  FF_INLINE const std::uint8_t* counted_mask(const Cursor& cursor, Index& count) {
    const int length = cursor.length();
    const std::uint8_t* mask = interpreter_.mask(cursor, mask_);
    count += mask ? count_set(mask, length) : length;
    return !mask && length % kLanes<T> ? leading_ones(length) : mask;
  }

  FF_FLATTEN FF_NOINLINE void add_scaled(Reduced values, const Cursor& cursor, Moments<T>& total) {
    const PowerMean<T> mean = call_.mean;
    const int end = padded<T>(cursor.length());
    const std::uint8_t* mask = counted_mask(cursor, total.n);
    T* terms = terms_;
    V even{}, odd{};
    with_mask<T>(mask, [&](auto keep) {
      const auto magnitude = [&](int i) {
        const V t = keep(i, mean.term(values(i)));
        store(terms + i, t);
        return Elementary<V>::abs(t);
      };
      int i = 0;
      for (; i + kLanes<T> < end; i += 2 * kLanes<T>) {
        even = larger(even, magnitude(i));
        odd = larger(odd, magnitude(i + kLanes<T>));
      }
      if (i < end) even = larger(even, magnitude(i));
    });
    mean.template rescale<double>(total, max_lanes(larger(even, odd)));

    const auto scale = Scale<T, V>::of(splat<V>(total.m));
    if (call_.needs_double()) {
      const RealPower<T, false> power{mean.p.value};
      double sums[kLanes<T>]{};
      for (int i = 0; i < end; i += kLanes<T>) {
        add_lanes<T>(sums, power(load(terms + i), scale));
      }
      for (const double sum : sums) total.s += sum;
      return;
    }
    with_power(mean.p, [&](auto power) {
      total.s += sum_vectors<T>(end, [&](int i, int) {
        values.prefetch_next(i);
        return power(load(terms + i), scale);
      });
    });
  }

  // For a small whole p, one pass finds both the maximum and the plain sum of powers. It fails
  // only if the maximum shows that these may have left the range of T.
  template <class Power>
  FF_FLATTEN FF_NOINLINE bool add_unscaled(Cursor& cursor, Index runs, Power power,
                                           Moments<T>& total) {
    constexpr int kRunsInChain = 8;
    const PowerMean<T> mean = call_.mean;
    const Operand* halves = interpreter_.unconverted_input();
    V peak{}, recent{};
    double sum = 0;
    Index count = 0;
    for (Index run = 1; run <= runs; ++run, cursor.advance()) {
      const auto add = [&, end = padded<T>(cursor.length())](auto term) {
        V peaks[4]{};
        recent += sum_by_lane<T>(end, [&](int i, int chain) {
          const V t = term(i);
          peaks[chain] = larger(peaks[chain], Elementary<V>::abs(t));
          return power(t, Unscaled{});
        });
        peak = larger(peak, larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
      };
      if (halves && cursor.length() % kLanes<T> == 0) {
        with_half<T>(*halves, [&](const auto* data) {
          add([mean, values = data + cursor.offset(call_.listing.lone_input)](int i) {
            prefetch(reinterpret_cast<std::uintptr_t>(values + i) + kPrefetchBytes);
            return mean.term(load_as<T>(values + i));
          });
        });
        count += cursor.length();
      } else {
        const Reduced values = values_of(cursor);
        const std::uint8_t* mask = counted_mask(cursor, count);
        with_mask<T>(mask, [&](auto keep) {
          add([&](int i) {
            if (mask) values.prefetch_next(i);  // on a lone stream the hardware does better
            return keep(i, mean.term(values(i)));
          });
        });
      }
      if (run % kRunsInChain == 0 || run == runs) sum += sum_lanes(std::exchange(recent, V{}));
    }
    const T m = max_lanes(peak);
    const double scale = power(double(m), Unscaled{});
    if (m != 0 && !(scale > 0x1p-90 && scale < 0x1p90)) return false;
    total = {m, m == 0 ? sum : sum / scale, count};
    return true;
  }

  static FF_INLINE int count_set(const std::uint8_t* mask, int length) {
    std::uint16_t count = 0;
    for (int i = 0; i < length; ++i) count += mask[i] != 0;
    return count;
  }

  const PMeanCall<T>& call_;
  SplitTotals<Moments<T>>& totals_;
  Interpreter<T> interpreter_;
  Buffer<T> terms_;
  Buffer<std::uint8_t> mask_;
};

// Across rows, a block of runs at a time so that one rescaling serves the whole block.
template <class T>
class ColumnReducer {
  using V = Vec<T>;
  static constexpr int kBlock = 32;

  struct Scratch {
    Buffer<T, kMaxRunAcross> copies[kBlock], m, block_m, block_s, block_n, result;
    Buffer<double, kMaxRunAcross> s, n;
    Buffer<std::uint8_t, kMaxRunAcross> masks[kBlock];
    Scratch() {}
  };

 public:
  ColumnReducer(const PMeanCall<T>& call, SplitTotals<Moments<T>>& totals)
      : call_(call), totals_(totals), interpreter_(call) {}

  void operator()(Cursor& cursor, Task task) {
    Scratch& scratch = *scratch_;
    const Span state = cursor.row_span(kState), result = cursor.row_span(kResult);
    const int end = padded<T>(state.length);
    if (sum_short_rows(cursor)) {
      for (Index run = 0; run < task.runs; ++run) cursor.advance();
      return finish(state, result);
    }
    std::fill_n(scratch.block_m.values, end, T(0));
    for (Index done = 0; done < task.runs; done += kBlock) {
      const int runs = static_cast<int>(std::min<Index>(kBlock, task.runs - done));
      if (call_.needs_double()) {
        add_block_in_double(read_block(cursor, runs), done == 0, end);
        continue;
      }
      sum_block(read_block(cursor, runs), end);
      // Rows that fit in one block need no running totals.
      if (call_.walk.depth <= kBlock) return finish(state, result);
      add_block(done == 0, end);
    }
    const auto total = [&](int i) {
      return Moments<T>{scratch.m[i], scratch.s[i], Index(scratch.n[i])};
    };
    if (call_.walk.splits > 1) {
      Moments<T>* totals = totals_.of(task.group, task.split);
      for (int i = 0; i < state.length; ++i) totals[i] = total(i);
    } else if (call_.needs_double()) {
      for (int i = 0; i < state.length; ++i) call_.finish_row(state, result, total(i), i);
    } else {
      convert<double, T>(scratch.s, scratch.block_s, end);
      convert<double, T>(scratch.n, scratch.block_n, end);
      finish(state, result);
    }
  }

 private:
  struct Block {
    int runs;
    typename Interpreter<T>::Reduced values[kBlock];
    const std::uint8_t* masks[kBlock];  // all null without a mask
  };

  // The rows of a plain table need no turning, and for a small whole p, usually no scale.
  bool sum_short_rows(const Cursor& cursor) {
    const int input = call_.listing.short_rows, length = call_.walk.tile_depth;
    if (input < 0 || call_.operands[kMask].data) return false;
    const Span rows = cursor.span(input);
    if (!ShortRows<T>{call_.mean, length}(call_.operands[input], rows, scratch_->block_s)) {
      return false;
    }
    std::fill_n(scratch_->block_m.values, padded<T>(rows.length), T(1));
    std::fill_n(scratch_->block_n.values, padded<T>(rows.length), T(length));
    return true;
  }

  FF_FLATTEN Block read_block(Cursor& cursor, int runs) {
    Block block;
    block.runs = runs;
    // A later tile would overwrite the runs of this one.
    const int depth = call_.walk.tile_depth;
    const bool spans_tiles = depth && cursor.place_in_tile() + runs > depth;
    for (int run = 0; run < runs; ++run, cursor.advance()) {
      auto& values = block.values[run] = interpreter_.reduced_values(cursor);
      if (!values.lasts || spans_tiles) {
        map_vectors<T>(scratch_->copies[run], cursor.length(), values);
        values.values = scratch_->copies[run];
      }
      block.masks[run] = interpreter_.lasting_mask(cursor, scratch_->masks[run]);
    }
    return block;
  }

  // Sets the terms of one vector of rows, raises block_m to cover them and counts them in block_n.
  FF_INLINE Scale<T, V> take_terms(const Block& block, const PowerMean<T>& mean, int i, V* terms) {
    Scratch& scratch = *scratch_;
    V m = load(&scratch.block_m[i]), other{}, n = splat<V>(T(block.runs));
    const auto take = [&](int run, V t) {
      terms[run] = t;
      m = larger(m, Elementary<V>::abs(t));
      std::swap(m, other);  // two chains hide the latency
    };
    if (block.masks[0]) {
      n = V{};
      for (int run = 0; run < block.runs; ++run) {
        take(run, kept<T>(block.masks[run] + i, mean.term(block.values[run](i))));
        n += kept<T>(block.masks[run] + i, splat<V>(T(1)));
      }
    } else {
#pragma GCC unroll 2
      for (int run = 0; run < block.runs; ++run) take(run, mean.term(block.values[run](i)));
    }
    m = larger(m, other);
    store(&scratch.block_m[i], m);
    store(&scratch.block_n[i], n);
    return Scale<T, V>::of(m);
  }

  FF_FLATTEN void sum_block(const Block& block, int end) {
    const PowerMean<T> mean = call_.mean;
    // A tile's runs each name their share of the next tile. Other runs name the run that follows.
    const auto& first = block.values[0];
    const std::uintptr_t step = first.upcoming - reinterpret_cast<std::uintptr_t>(first.values);
    const std::uintptr_t further = first.lasts && !call_.walk.tile_depth ? step * (kBlock - 1) : 0;
    with_power(mean.p, [&](auto power) {
      for (int i = 0; i < end; i += kLanes<T>) {
        V terms[kBlock], sum{}, other{};
        const auto scale = take_terms(block, mean, i, terms);
#pragma GCC unroll 2
        for (int run = 0; run < block.runs; ++run) {
          prefetch(block.values[run].upcoming + further + i * sizeof(T));
          sum += power(terms[run], scale);
          std::swap(sum, other);
        }
        store(&scratch_->block_s[i], sum + other);
      }
    });
  }

  void add_block(bool first, int end) {
    Scratch& scratch = *scratch_;
    if (first) {
      std::fill_n(scratch.s.values, end, 0.0);
      std::fill_n(scratch.n.values, end, 0.0);
    } else {
      rescale(end);
    }
    for (int i = 0; i < end; ++i) {
      scratch.m[i] = scratch.block_m[i];
      scratch.s[i] += scratch.block_s[i];
      scratch.n[i] += scratch.block_n[i];
    }
  }

  void add_block_in_double(const Block& block, bool first, int end) {
    Scratch& scratch = *scratch_;
    V terms[kBlock];
    for (int i = 0; i < end; i += kLanes<T>) take_terms(block, call_.mean, i, terms);
    std::fill_n(scratch.block_s.values, end, T(0));
    add_block(first, end);
    const RealPower<T, false> power{call_.mean.p.value};
    for (int i = 0; i < end; i += kLanes<T>) {
      const auto scale = take_terms(block, call_.mean, i, terms);
      for (int run = 0; run < block.runs; ++run) {
        add_lanes<T>(&scratch.s[i], power(terms[run], scale));
      }
    }
  }

  // In double: sorted input rescales at every block, and float factors would add up to an error.
  void rescale(int end) {
    using Wide = Vec<double>;
    Scratch& scratch = *scratch_;
    with_power(Exponent<double>(call_.mean.p.value), [&](auto power) {
      for (int i = 0; i < end; i += kLanes<double>) {
        if (!std::memcmp(&scratch.m[i], &scratch.block_m[i], sizeof(T) * kLanes<double>)) continue;
        Wide before, after;
        for (int lane = 0; lane < kLanes<double>; ++lane) {
          before[lane] = scratch.m[i + lane];
          after[lane] = scratch.block_m[i + lane];
        }
        const Wide s = load(&scratch.s[i]);
        const Wide factor = power(before, Scale<double, Wide>::of(after));
        store(&scratch.s[i], before == after ? s : s * factor);
      }
    });
  }

  void finish(Span state, Span result) {
    Scratch& scratch = *scratch_;
    const PowerMean<T> mean = call_.mean;
    const T *m = scratch.block_m, *s = scratch.block_s, *n = scratch.block_n;
    for (int i = 0; i < state.length; i += kLanes<T>) {
      store(&scratch.result[i], mean.result(load(m + i), load(s + i), load(n + i)));
    }
    write_run(call_.plane(0), state, m);
    write_run(call_.plane(1), state, s);
    write_run(call_.plane(2), state, n);
    write_run<T>(call_.operands[kResult], result, scratch.result);
  }

  const PMeanCall<T>& call_;
  SplitTotals<Moments<T>>& totals_;
  Interpreter<T> interpreter_;
  std::unique_ptr<Scratch> scratch_ = std::make_unique<Scratch>();
};

template <class T>
class PMeanKernel : public Kernel {
 public:
  PMeanKernel(const Program& program, const Grid& grid)
      : walk_(grid, run_length_for(program)),
        listing_(program, walk_, kLanes<T>),
        spec_{1, program.reducer.eps, listing_.reduced.negated, program.reducer.complemented,
              program.reducer.empty},
        rows_(grid.rows()) {}

  void run(const Operands& operands, double p, Team& team) const override {
    PMean spec = spec_;
    spec.p = p;
    const PMeanCall<T> call{{walk_, listing_, operands, p, team}, PowerMean<T>(spec), rows_};
    prepare_output(operands[kState], 3 * rows_);
    prepare_output(operands[kResult], rows_);
    SplitTotals<Moments<T>> totals(walk_);
    if (walk_.across) {
      for_each_task(walk_, team, [&] { return ColumnReducer<T>(call, totals); });
    } else {
      for_each_task(walk_, team, [&] { return RowReducer<T>(call, totals); });
    }
    totals.merge(
        team, [&](Moments<T> a, Moments<T> b) { return call.mean.template merge<double>(a, b); },
        [&](const Cursor& cursor, const Moments<T>* merged) {
          const Span state = cursor.row_span(kState), result = cursor.row_span(kResult);
          for (int i = 0; i < state.length; ++i) call.finish_row(state, result, merged[i], i);
        });
  }

 private:
  Walk walk_;
  Listing listing_;
  PMean spec_;
  Index rows_;
};

}  // namespace fastfuzzy
