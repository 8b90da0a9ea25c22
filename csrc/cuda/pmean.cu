// pMean and pMeanError.
#include "cuda/skeletons.cuh"

namespace fastfuzzy::cuda {
namespace {

template <class Stored>
struct PMeanOp {
  using T = Arithmetic<Stored>;
  static constexpr int kPack = kPackOf<Stored>;
  static constexpr int kUnroll = 4;

  struct Inputs {
    Pack<Stored, kPack> x;
    Pack<std::uint8_t, kPack> counts;
  };

  PowerMean<T> mean;
  const std::uint8_t* mask;
  T* state;
  Index plane;
  RowValues<Stored> result;
  const Stored* x;

  PMeanOp(const Grid& grid, const PMean& spec, const Operands& operands)
      : mean(spec),
        mask(static_cast<const std::uint8_t*>(operands[kMask].data)),
        state(static_cast<T*>(operands[kState].data)),
        plane(grid.rows()),
        result(operands[kResult]),
        x(static_cast<const Stored*>(operands[kInput].data)) {}

  FF_INLINE Inputs load(const Tiling& tiling, const Position& at) const {
    return {Pack<Stored, kPack>::load(x + at.offset[kInput], tiling.steps[kInput], at.count),
            load_flags<kPack>(mask, at.offset[kMask], tiling.steps[kMask], at.count)};
  }
};

template <class Stored>
struct Forward : PMeanOp<Stored> {
  using Base = PMeanOp<Stored>;
  using Base::Base, Base::kPack, Base::kUnroll, Base::mean, Base::plane;
  using T = typename Base::T;
  using Total = Moments<T>;

  // The maximum comes first, so that one rescaling serves the whole turn.
  template <int kRows>
  FF_INLINE void add(Total (&totals)[kRows], const typename Base::Inputs (&inputs)[kUnroll]) const {
    constexpr int kEach = kUnroll * kPack / kRows;
    T terms[kRows][kEach];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      T m = 0;
      int n = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int element = i * kRows + r;
        const auto& input = inputs[element / kPack];
        const bool counts = input.counts[element % kPack];
        terms[r][i] = counts ? mean.term(T(input.x[element % kPack])) : T(0);
        m = std::fmax(m, std::fabs(terms[r][i]));
        n += counts;
      }
      totals[r].n += n;
      mean.rescale(totals[r], m);
    }
    with_power(mean.p, [&](auto power) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const auto scale = Scale<T>::of(totals[r].m);
        T sum = 0;
#pragma unroll
        for (int i = 0; i < kEach; ++i) sum += power(terms[r][i], scale);
        totals[r].s += sum;
      }
    });
  }

  FF_INLINE Total merge(Total a, Total b) const { return mean.merge(a, b); }

  FF_INLINE void finish(const Position& row, Total total) const {
    T* planes = this->state + row.offset[kState];
    const T m = planes[0] = total.m, s = planes[plane] = T(total.s);
    const T n = planes[2 * plane] = T(total.n);
    this->result.set(row.offset[kResult], mean.result(m, s, n));
  }
};

// For p under 1 the root magnifies the rounding of s, so both are taken in double. No such power
// leaves double's range, so a total's s is the sum of t^p, and is scaled only at the end.
template <class Stored>
struct SmallPowerForward : PMeanOp<Stored> {
  using Base = PMeanOp<Stored>;
  using Base::Base, Base::kPack, Base::mean, Base::plane;
  using T = typename Base::T;
  using Total = Moments<T>;
  static constexpr int kUnroll = 1;

  FF_INLINE double power(T t) const { return Elementary<double>::pow(t, mean.p.value); }

  template <int kRows>
  FF_INLINE void add(Total (&totals)[kRows], const typename Base::Inputs (&inputs)[kUnroll]) const {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (!inputs[0].counts[i]) continue;
      const T t = mean.term(T(inputs[0].x[i]));
      totals[i % kRows] = merge(totals[i % kRows], {std::fabs(t), power(t), 1});
    }
  }

  FF_INLINE Total merge(Total a, Total b) const { return {larger(a.m, b.m), a.s + b.s, a.n + b.n}; }

  FF_INLINE void finish(const Position& row, Total total) const {
    const double s = total.m == 0 ? total.s : total.s / power(total.m);
    T* planes = this->state + row.offset[kState];
    planes[0] = total.m, planes[plane] = T(s), planes[2 * plane] = T(total.n);
    const double value = mean.template result<double>(total.m, s, double(total.n));
    this->result.set(row.offset[kResult], T(value));
  }
};

template <class Stored>
struct Backward : PMeanOp<Stored> {
  using Base = PMeanOp<Stored>;
  using Base::kPack, Base::kUnroll, Base::mean, Base::plane;
  using T = typename Base::T;

  struct Row {
    Scale<T> scale;
    T weight;
  };

  Stored* gradient;

  Backward(const Grid& grid, const PMean& spec, const Operands& operands)
      : Base(grid, spec, operands), gradient(static_cast<Stored*>(operands[kInputGradient].data)) {}

  FF_INLINE Row prepare(const Position& row) const {
    const T* planes = this->state + row.offset[kState];
    const T incoming = this->result.get(row.offset[kResultGradient]);
    return {Scale<T>::of(planes[0]), incoming * mean.weight(planes[plane], planes[2 * plane])};
  }

  template <int kRows>
  FF_INLINE void apply(const Tiling& tiling, const Position (&positions)[kUnroll],
                       const typename Base::Inputs (&inputs)[kUnroll],
                       const Row (&rows)[kRows]) const {
    Pack<Stored, kPack> packs[kUnroll];
    with_power(mean.p_less_one, [&](auto power) {
#pragma unroll
      for (int element = 0; element < kUnroll * kPack; ++element) {
        const int u = element / kPack, i = element % kPack;
        const Row& row = rows[i % kRows];
        const T value = row.weight * power(mean.term(T(inputs[u].x[i])), row.scale);
        packs[u].set(i, Stored(inputs[u].counts[i] ? value : T(0)));
      }
    });
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const Position& at = positions[u];
      packs[u].store(gradient + at.offset[kInputGradient], tiling.steps[kInputGradient], at.count);
    }
  }
};

}  // namespace

void pmean_forward(const Grid& grid, const PMean& spec, const Operands& operands,
                   const Queue& queue) {
  with_dtype(operands[kInput].dtype, [&](auto stored) {
    using Stored = decltype(stored);
    if constexpr (!std::is_same_v<Stored, double>) {
      if (spec.p < 1) return reduce(SmallPowerForward<Stored>(grid, spec, operands), grid, queue);
    }
    reduce(Forward<Stored>(grid, spec, operands), grid, queue);
  });
}

void pmean_backward(const Grid& grid, const PMean& spec, const Operands& operands,
                    const Queue& queue) {
  with_dtype(operands[kInput].dtype, [&](auto stored) {
    map(Backward<decltype(stored)>(grid, spec, operands), grid, queue);
  });
}

}  // namespace fastfuzzy::cuda
