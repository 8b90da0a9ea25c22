// The gradient of a lone aggregator, straight from tensor to tensor. Through the interpreter's
// buffers, half types and short rows would take twice the work.
#pragma once

#include "cpu/runs.h"

namespace fastfuzzy {

// out = w (lo(u) / m)^exponent, on rows that each have a w and an m.
template <class T>
struct LonePower {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  Shift<T> shift;
  Exponent<T> exponent;
  bool negated;  // 1 - u takes the place of u
  const T *weights, *largest;
  int length;  // of a row

  // The spans have an element for each row. Both operands have one dtype.
  FF_FLATTEN FF_NOINLINE void operator()(const Operand& input, Span from, const Operand& output,
                                         Span to) const {
    with_storage<T>(input, [&](auto* data) {
      auto* target = static_cast<decltype(data)>(output.data) + to.offset;
      with_power(exponent, [&](auto raise) { rows(data + from.offset, from, target, to, raise); });
    });
  }

 private:
  template <class Stored, class Raise>
  FF_INLINE void rows(const Stored* source, Span from, Stored* target, Span to, Raise raise) const {
    const int length = this->length;
    const T sign = negated ? -1 : 1, base = negated;
    // A row shorter than a vector spills into the next ones, which are written after it.
    const int spilling_rows = length < kWidth ? from.length - ceil_div(kWidth, length) : 0;
    for (int first = 0; first < from.length; first += kWidth) {
      const auto scales = Scale<T, V>::of(load(largest + first));
      for (int row = first; row < std::min(first + kWidth, from.length); ++row) {
        const int lane = row - first;
        const Scale<T, V> scale{splat<V>(scales.divisor[lane]), splat<V>(scales.boost[lane]),
                                splat<V>(scales.inverse[lane])};
        const auto compute = [=, weight = weights[row], lo = shift](const Stored* u, Stored* out) {
          prefetch(reinterpret_cast<std::uintptr_t>(u) + kPrefetchBytes);
          store_as(out, weight * raise(lo.lo(sign * load_as<T>(u) + base), scale));
        };
        const Stored* u = source + row * from.step;
        Stored* out = target + row * to.step;
        if (length >= kWidth) {
          const int last = length - kWidth;  // it may overlap the vector before it
#pragma GCC unroll 2
          for (int i = 0; i < last; i += kWidth) compute(u + i, out + i);
          compute(u + last, out + last);
        } else if (row < spilling_rows) {
          compute(u, out);
        } else {
          Stored vector[kWidth]{};
          std::copy_n(u, length, vector);
          compute(vector, vector);
          std::copy_n(vector, length, out);
        }
      }
    }
  }
};

}  // namespace fastfuzzy
