// The product connectives, and their gradients with or without a sum over broadcast axes.
#pragma once

#include "cpu/runs.h"

namespace fastfuzzy::FF_TARGET {

// One thread's buffers and vector loops.
template <class T>
class ConnectiveRuns {
 public:
  ConnectiveRuns(const Connective& spec, const Operands& operands)
      : kind_(spec.kind), shift_(spec.eps), operands_(operands) {}

  void values(const Cursor& cursor, T* out) {
    const T *u = read(cursor, kLeft), *v = read(cursor, kRight);
    with_connective(kind_, [=, shift = shift_, length = cursor.length()](auto op) {
      for (int i = 0; i < length; i += kLanes<T>) {
        store(out + i, op.value(shift, load(u + i), load(v + i)));
      }
    });
  }

  void gradients(const Cursor& cursor, T* left, T* right) {
    const T *u = read(cursor, kLeft), *v = read(cursor, kRight), *incoming = read(cursor, kOut);
    with_connective(kind_, [=, shift = shift_, length = cursor.length()](auto op) {
      for (int i = 0; i < length; i += kLanes<T>) {
        const auto partials = op.partials(shift, load(u + i), load(v + i));
        const Vec<T> gradient = load(incoming + i);
        store(left + i, gradient * partials.left);
        store(right + i, gradient * partials.right);
      }
    });
  }

  T* buffer(int operand) { return buffers_[operand]; }
  T* target(const Cursor& cursor, int operand) {
    return run_target(operands_[operand], cursor.span(operand), buffer(operand));
  }

 private:
  const T* read(const Cursor& cursor, int operand) {
    return read_run(operands_[operand], cursor.span(operand), buffer(operand));
  }

  ConnectiveKind kind_;
  Shift<T> shift_;
  const Operands& operands_;
  Buffer<T> buffers_[kRightGradient + 1];
};

template <class T>
void connective_forward(const Grid& grid, const Connective& spec, const Operands& operands,
                        int threads) {
  prepare_output(operands[kOut], grid.elements());
  for_each_task(Walk(grid), threads, [&] {
    return [&, runs = ConnectiveRuns<T>(spec, operands)](Cursor& cursor, Task task) mutable {
      for (Index run = 0; run < task.runs; ++run, cursor.advance()) {
        T* out = runs.target(cursor, kOut);
        runs.values(cursor, out);
        write_run(operands[kOut], cursor.span(kOut), out);
      }
    };
  });
}

template <class T>
void connective_backward(const Grid& grid, const Connective& spec, const Operands& operands,
                         int threads) {
  prepare_output(operands[kLeftGradient], grid.elements());
  prepare_output(operands[kRightGradient], grid.elements());
  for_each_task(Walk(grid), threads, [&] {
    return [&, runs = ConnectiveRuns<T>(spec, operands)](Cursor& cursor, Task task) mutable {
      for (Index run = 0; run < task.runs; ++run, cursor.advance()) {
        T *left = runs.target(cursor, kLeftGradient), *right = runs.target(cursor, kRightGradient);
        runs.gradients(cursor, left, right);
        write_run(operands[kLeftGradient], cursor.span(kLeftGradient), left);
        write_run(operands[kRightGradient], cursor.span(kRightGradient), right);
      }
    };
  });
}

// Adds a run to one total, or lane by lane to as many.
template <class T>
FF_INLINE void add_run(T* run, int length, double* totals, Index step) {
  if (step == 0) {
    fill_padding(run, length, T(0));
    *totals += sum_vectors<T>(padded<T>(length), [run](int i) { return load(run + i); });
  } else if (step == 1) {
    for (int i = 0; i < length; ++i) totals[i] += run[i];
  } else {
    for (int i = 0; i < length; ++i) totals[i * step] += run[i];
  }
}

// The one gradient that is asked for, summed along each row.
template <class T>
void connective_backward_sum(const Grid& grid, const Connective& spec, const Operands& operands,
                             int threads) {
  const int wanted = operands[kLeftGradient].data ? kLeftGradient : kRightGradient;
  const Walk walk(grid);
  const auto finish = [&](Span span, const double* sums) {
    Buffer<T> rounded;
    convert<double, T>(sums, rounded, span.length);
    write_run<T>(operands[wanted], span, rounded);
  };

  prepare_output(operands[wanted], grid.rows());
  SplitTotals<double> totals(walk);
  for_each_task(walk, threads, [&] {
    return [&, runs = ConnectiveRuns<T>(spec, operands)](Cursor& cursor, Task task) mutable {
      const Span span = cursor.row_span(wanted);
      Buffer<double> own;
      double* sums = walk.splits > 1 ? totals.of(task.group, task.split) : own.values;
      std::fill_n(sums, span.length, 0.0);
      for (Index run = 0; run < task.runs; ++run, cursor.advance()) {
        runs.gradients(cursor, runs.buffer(kLeftGradient), runs.buffer(kRightGradient));
        add_run(runs.buffer(wanted), cursor.length(), sums, walk.across);
      }
      if (walk.splits == 1) finish(span, sums);
    };
  });
  totals.merge(
      threads, [](double a, double b) { return a + b; },
      [&](const Cursor& cursor, const double* sums) { finish(cursor.row_span(wanted), sums); });
}

}  // namespace fastfuzzy::FF_TARGET
