// Runs a formula's program one run at a time. Each step is a vector loop over buffers that stay in
// the cache, so its dispatch costs little and no compiler is needed.
#pragma once

#include "cpu/kernels.h"
#include "cpu/runs.h"

namespace fastfuzzy::FF_TARGET {

constexpr int kFormulaRun = 512;

// A program whose steps share as few buffers as their lifetimes allow.
struct Program {
  const std::vector<Step>& steps;
  int seed;  // the steps before this one compute the value; those after it, the gradients
  std::vector<int> buffer_of;
  int buffers = 0;

  explicit Program(const std::vector<Step>& all) : steps(all), seed(size()), buffer_of(all.size()) {
    std::vector<int> last_use(steps.size(), -1), spare;
    for (int i = 0; i < size(); ++i) {
      if (steps[i].code == Step::kSeed) seed = i;
      for_each_source(steps[i], [&](int source) { last_use[source] = i; });
    }
    for (int i = 0; i < size(); ++i) {
      // A step may overwrite its own source, since it works lane by lane.
      for_each_source(steps[i], [&](int source) {
        if (last_use[source] == i) spare.push_back(buffer_of[source]), last_use[source] = -1;
      });
      if (steps[i].code == Step::kEmit) continue;
      if (spare.empty()) spare.push_back(buffers++);
      buffer_of[i] = spare.back();
      spare.pop_back();
    }
  }

  int size() const { return static_cast<int>(steps.size()); }

 private:
  template <class Visit>
  static void for_each_source(const Step& step, Visit visit) {
    if (step.code == Step::kLoad) return;
    visit(step.a);
    if (step.code != Step::kNot && step.code != Step::kSeed && step.code != Step::kEmit)
      visit(step.b);
  }
};

template <class T>
class Interpreter {
  using V = Vec<T>;

  struct alignas(64) Register {
    T values[kFormulaRun + 64 / sizeof(T)];
    Register() {}
  };

 public:
  Interpreter(const Program& program, const Operands& operands)
      : program_(program), operands_(operands), buffers_(program.buffers), runs_(program.size()) {}

  FF_NOINLINE const T* values(const Cursor& cursor) {
    for (int i = 0; i < program_.seed; ++i) execute(i, cursor);
    return runs_[program_.seed - 1];
  }

  T* gradient_target(const Cursor&) { return buffer(program_.seed); }

 protected:
  T* buffer(int step) { return buffers_[program_.buffer_of[step]].values; }

  FF_FLATTEN FF_NOINLINE void execute(int number, const Cursor& cursor) {
    const Step& step = program_.steps[number];
    T* out = buffer(number);
    if (step.code == Step::kLoad) {
      const Span span = cursor.span(kInput + step.a);
      runs_[number] = read_run(operands_[kInput + step.a], span, out);
      prefetch_next_run<T>(operands_[kInput + step.a], span);
      return;
    }
    const Shift<T> shift(step.eps);
    const T *a = runs_[step.a], *b = step.code == Step::kNot ? a : runs_[step.b];
    const auto apply = [=, length = cursor.length()](auto lanewise) {
#pragma GCC unroll 4
      for (int i = 0; i < length; i += kLanes<T>)
        store(out + i, lanewise(load(a + i), load(b + i)));
    };
    runs_[number] = out;
    switch (step.code) {
      case Step::kNot:
        return apply([](V u, V) { return T(1) - u; });
      case Step::kAnd:
        return apply([=](V u, V v) { return And::value(shift, u, v); });
      case Step::kOr:
        return apply([=](V u, V v) { return Or::value(shift, u, v); });
      case Step::kPull:
        return apply([=](V adjoint, V v) { return adjoint * And::partials(shift, v, v).left; });
      case Step::kPullNegated:
        return apply([=](V adjoint, V v) { return -adjoint * And::partials(shift, v, v).left; });
      default:
        return apply([](V u, V v) { return u + v; });
    }
  }

  const Program& program_;
  const Operands& operands_;
  std::vector<Register> buffers_;
  std::vector<const T*> runs_;  // each step's result: its buffer, or an atom in place
};

}  // namespace fastfuzzy::FF_TARGET
