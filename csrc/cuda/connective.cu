// The product connectives, and their gradients with or without a sum over broadcast axes.
#include "cuda/skeletons.cuh"

namespace fastfuzzy::cuda {
namespace {

// kInputs is 2 forward, and 3 backward, where the incoming gradient is read too.
template <class Stored, int kInputs>
struct ConnectiveOp {
  using T = Arithmetic<Stored>;
  static constexpr int kPack = kPackOf<Stored>;
  static constexpr int kUnroll = 2;
  using Values = Pack<Stored, kPack>;

  struct Inputs {
    Values of[kInputs];
    int count;
  };
  struct Row {};

  ConnectiveKind kind;
  Shift<T> shift;
  Stored* data[kMaxOperands] = {};

  ConnectiveOp(const Connective& spec, const Operands& operands)
      : kind(spec.kind), shift(spec.eps) {
    for (std::size_t i = 0; i < operands.size(); ++i)
      data[i] = static_cast<Stored*>(operands[i].data);
  }

  FF_INLINE Row prepare(const Position&) const { return {}; }

  FF_INLINE Inputs load(const Tiling& tiling, const Position& at) const {
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      inputs.of[i] = Values::load(data[i] + at.offset[i], tiling.steps[i], at.count);
    }
    inputs.count = at.count;
    return inputs;
  }

  FF_INLINE void store(int operand, const Tiling& tiling, const Position& at, Values values) const {
    if (!data[operand]) return;
    values.store(data[operand] + at.offset[operand], tiling.steps[operand], at.count);
  }

  // Calls use(i, gradients) for each element of a pack.
  template <class Use>
  FF_INLINE void gradients(const Inputs& inputs, Use use) const {
    with_connective(kind, [&](auto op) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const auto partials = op.partials(shift, T(inputs.of[kLeft][i]), T(inputs.of[kRight][i]));
        const T incoming = T(inputs.of[kIncoming][i]);
        use(i, Partials<T>{incoming * partials.left, incoming * partials.right});
      }
    });
  }
};

template <class Stored, class Base = ConnectiveOp<Stored, 2>>
struct Forward : Base {
  using Base::Base;
  using T = typename Base::T;

  FF_INLINE void apply(const Tiling& tiling, const Position* positions,
                       const typename Base::Inputs* inputs, const typename Base::Row*) const {
#pragma unroll
    for (int u = 0; u < Base::kUnroll; ++u) {
      const auto& x = inputs[u].of;
      typename Base::Values out;
      with_connective(this->kind, [&](auto op) {
#pragma unroll
        for (int i = 0; i < Base::kPack; ++i) {
          out.set(i, Stored(op.value(this->shift, T(x[kLeft][i]), T(x[kRight][i]))));
        }
      });
      this->store(kOut, tiling, positions[u], out);
    }
  }
};

template <class Stored, class Base = ConnectiveOp<Stored, 3>>
struct Backward : Base {
  using Base::Base;

  FF_INLINE void apply(const Tiling& tiling, const Position* positions,
                       const typename Base::Inputs* inputs, const typename Base::Row*) const {
#pragma unroll
    for (int u = 0; u < Base::kUnroll; ++u) {
      typename Base::Values left, right;
      this->gradients(inputs[u], [&](int i, auto gradient) {
        left.set(i, Stored(gradient.left));
        right.set(i, Stored(gradient.right));
      });
      this->store(kLeftGradient, tiling, positions[u], left);
      this->store(kRightGradient, tiling, positions[u], right);
    }
  }
};

// The one gradient that is asked for, summed along each row.
template <class Stored, class Base = ConnectiveOp<Stored, 3>>
struct BackwardSum : Base {
  using Base::Base;
  using T = typename Base::T;
  using Total = double;

  template <int kRows>
  FF_INLINE void add(Total (&totals)[kRows], const typename Base::Inputs* inputs) const {
    const bool left = this->data[kLeftGradient];
    T sums[kRows] = {};
#pragma unroll
    for (int u = 0; u < Base::kUnroll; ++u) {
      this->gradients(inputs[u], [&](int i, auto gradient) {
        if (i < inputs[u].count) sums[i % kRows] += left ? gradient.left : gradient.right;
      });
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) totals[r] += sums[r];
  }

  FF_INLINE Total merge(Total a, Total b) const { return a + b; }

  FF_INLINE void finish(const Position& row, Total total) const {
    Stored* target = this->data[kLeftGradient]
                         ? this->data[kLeftGradient] + row.offset[kLeftGradient]
                         : this->data[kRightGradient] + row.offset[kRightGradient];
    *target = Stored(T(total));
  }
};

}  // namespace

void connective_forward(const Grid& grid, const Connective& spec, const Operands& operands,
                        const Queue& queue) {
  with_dtype(operands[kLeft].dtype,
             [&](auto stored) { map(Forward<decltype(stored)>(spec, operands), grid, queue); });
}

void connective_backward(const Grid& grid, const Connective& spec, const Operands& operands,
                         const Queue& queue) {
  with_dtype(operands[kLeft].dtype,
             [&](auto stored) { map(Backward<decltype(stored)>(spec, operands), grid, queue); });
}

void connective_backward_sum(const Grid& grid, const Connective& spec, const Operands& operands,
                             const Queue& queue) {
  with_dtype(operands[kLeft].dtype, [&](auto stored) {
    reduce(BackwardSum<decltype(stored)>(spec, operands), grid, queue);
  });
}

}  // namespace fastfuzzy::cuda
