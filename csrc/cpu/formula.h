// A quantified formula in one pass forward and one backward, with nothing of the grid's size
// stored.
#pragma once

#include <cstdlib>
#include <new>

#include "cpu/connective.h"
#include "cpu/interpreter.h"
#include "cpu/pmean.h"

namespace fastfuzzy::FF_TARGET {

template <class T>
void formula_forward(const Grid& grid, const Quantifier& spec, const Operands& operands,
                     int threads) {
  const Program program(spec.steps);
  const PMeanCall<T> call(grid, spec.mean, operands, kFormulaRun);
  reduce_pmean<Interpreter<T>>(call, threads, program, operands);
}

// Each atom's gradient sums over the variables that the atom lacks. The threads take slices of one
// axis, so they share the sums of atoms that have this axis and keep their own for the others.
class GradientSums {
 public:
  int axis = 0, slices = 1;

  GradientSums(const Grid& grid, const Operands& operands, int threads)
      : grid_(grid), first_(kInput + (static_cast<int>(operands.size()) - kInput) / 2) {
    for (int operand = first_; operand < static_cast<int>(operands.size()); ++operand) {
      Index elements = operands[operand].data ? 1 : 0;
      for (int a = 0; a < grid.rank(); ++a)
        elements *= grid.strides[operand][a] ? grid.sizes[a] : 1;
      if (elements == grid.elements()) prepare_output(operands[operand], elements);
      atoms_.push_back({elements == grid.elements() ? 0 : elements, 0});
    }
    choose_slices(useful_threads(threads, grid.elements()));

    Index total = 0;
    for (int atom = 0; atom < count(); ++atom) {
      atoms_[atom].start = total;
      total += copies(atom) * pitch(atom);
    }
    if (!total) return;
    sums_.reset(static_cast<double*>(std::calloc(total, sizeof(double))));
    if (!sums_) throw std::bad_alloc();
    advise_huge_pages(sums_.get(), total * Index{sizeof(double)});
  }

  int operand(int atom) const { return first_ + atom; }
  int count() const { return static_cast<int>(atoms_.size()); }

  // Null where there is nothing to sum.
  double* of(int atom, Index slice) const {
    if (!atoms_[atom].elements) return nullptr;
    return sums_.get() + atoms_[atom].start + slice % copies(atom) * pitch(atom);
  }

  template <class T>
  void deliver(const Operands& operands, int threads) const {
    for (int atom = 0; atom < count(); ++atom) {
      const Index elements = atoms_[atom].elements, stride = pitch(atom), parts = copies(atom);
      const double* sums = of(atom, 0);
      T* gradient = static_cast<T*>(operands[operand(atom)].data);
      parallel_ranges(elements, useful_threads(threads, elements), [=](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
          double sum = sums[i];
          for (Index part = 1; part < parts; ++part) sum += sums[part * stride + i];
          gradient[i] = T(sum);
        }
      });
    }
  }

 private:
  static constexpr Index kMaxPrivateSums = Index{1} << 25;

  struct Atom {
    Index elements, start;
  };
  struct Free {
    void operator()(double* sums) const { std::free(sums); }
  };

  bool lacks(int atom, int some_axis) const { return !grid_.strides[operand(atom)][some_axis]; }
  Index copies(int atom) const { return lacks(atom, axis) ? slices : 1; }
  // A cache line apart, so that threads do not contend for small atoms.
  Index pitch(int atom) const { return atoms_[atom].elements ? atoms_[atom].elements + 8 : 0; }

  // The axis that gives the most slices, and of those the one with the fewest private sums.
  void choose_slices(int threads) {
    const int run_axis = Walk::choose_run_axis(grid_);
    Index least_private = 0;
    for (int candidate = 0; candidate < grid_.rank(); ++candidate) {
      Index private_sums = 1;
      for (int atom = 0; atom < count(); ++atom) {
        if (lacks(atom, candidate)) private_sums += atoms_[atom].elements;
      }
      // A slice holds whole runs, and enough of the axis that a remainder hardly unbalances it.
      const Index size = grid_.sizes[candidate];
      const Index pieces = candidate == run_axis ? size / kFormulaRun
                           : size % threads      ? size / 2
                                                 : size;
      const Index affordable = std::max<Index>(2, kMaxPrivateSums / private_sums);
      const int offered = static_cast<int>(std::min({Index{threads}, pieces, affordable}));
      if (offered > slices || (offered == slices && private_sums < least_private)) {
        axis = candidate, slices = offered, least_private = private_sums;
      }
    }
  }

  const Grid& grid_;
  int first_;
  std::vector<Atom> atoms_;
  std::unique_ptr<double, Free> sums_;
};

template <class T>
class AdjointInterpreter : public Interpreter<T> {
 public:
  AdjointInterpreter(const Program& program, const Operands& operands,
                     const std::vector<double*>& sums)
      : Interpreter<T>(program, operands), sums_(sums) {}

  void pull_back(const Cursor& cursor, const T* gradient, const std::uint8_t* mask) {
    const Program& program = this->program_;
    this->runs_[program.seed] = gradient;
    for (int i = program.seed + 1; i < program.size(); ++i) {
      const Step& step = program.steps[i];
      if (step.code == Step::kEmit) {
        emit(step.b, this->buffer(step.a), cursor, mask);
      } else {
        this->execute(i, cursor);
      }
    }
  }

 private:
  void emit(int atom, T* run, const Cursor& cursor, const std::uint8_t* mask) {
    const int operand = kInput + static_cast<int>(sums_.size()) + atom;
    const Span span = cursor.span(operand);
    // The seed is 0 outside the guard, but 0 times an unchecked NaN is not.
    for (int i = 0; mask && i < span.length; i += kLanes<T>) {
      store(run + i, load_flags<T>(mask + i) ? load(run + i) : Vec<T>{});
    }
    if (sums_[atom]) {
      add_run(run, span.length, sums_[atom] + span.offset, span.step);
    } else {
      write_run(this->operands_[operand], span, run);
      prefetch_next_run<T>(this->operands_[operand], span);
    }
  }

  const std::vector<double*>& sums_;
};

template <class T>
void formula_backward(const Grid& grid, const Quantifier& spec, const Operands& operands,
                      int threads) {
  const Program program(spec.steps);
  const GradientSums sums(grid, operands, threads);

  const auto pull_back_slice = [&](Index slice) {
    const Index size = grid.sizes[sums.axis], first = size * slice / sums.slices;
    const auto start_of = [&](std::size_t operand) {
      return first * grid.strides[operand][sums.axis];
    };
    Grid part = grid;
    part.sizes[sums.axis] = size * (slice + 1) / sums.slices - first;
    Operands moved = operands;
    for (std::size_t i = 0; i < moved.size(); ++i) {
      if (!moved[i].data) continue;
      moved[i].data = static_cast<char*>(moved[i].data) + start_of(i) * size_of(moved[i].dtype);
    }
    std::vector<double*> targets(sums.count());
    for (int atom = 0; atom < sums.count(); ++atom) {
      if (double* all = sums.of(atom, slice)) targets[atom] = all + start_of(sums.operand(atom));
    }

    PMeanCall<T> call(part, spec.mean, moved, kFormulaRun);
    call.rows = grid.rows();  // the planes of the state are still that far apart
    for_each_task(call.walk, 1, [&] {
      return PMeanBackward<T, AdjointInterpreter<T>>(call, program, moved, targets);
    });
  };
  parallel_ranges(sums.slices, sums.slices > 1 ? threads : 1, [&](Index begin, Index end) {
    for (Index slice = begin; slice < end; ++slice) pull_back_slice(slice);
  });
  sums.deliver<T>(operands, threads);
}

}  // namespace fastfuzzy::FF_TARGET
