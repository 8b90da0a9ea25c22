// The plain sums of powers of many short rows, straight from their tensor.
#pragma once

#include "cpu/tiles.h"

namespace fastfuzzy {

template <class T>
struct ShortRows {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

  PowerMean<T> mean;
  int length;  // of a row: a vector or more

  // The span has an element for each row. False if p is not small and whole, or if some sum shows
  // that its powers may have left the range of T.
  FF_FLATTEN FF_NOINLINE bool operator()(const Operand& input, Span rows, T* sums) const {
    bool is_sound = false;
    with_storage<T>(input, [&](const auto* data) {
      is_sound = with_fixed_power(mean.p, [&](auto power) {
        V least = splat<V>(T(1)), most = least;
        for (int first = 0; first < rows.length; first += kWidth) {
          const V found = sums_of(data + rows.offset, rows, first, power);
          store(sums + first, found);
          least = smaller(least, found), most = larger(most, found);
        }
        return -max_lanes(-least) > T(0x1p-80) && max_lanes(most) < T(0x1p80);
      });
    });
    return is_sound;
  }

 private:
  template <int kParity>
  struct EveryOther {
    static constexpr int lane(int i) { return 2 * i + kParity; }
  };

  // Of a vector's worth of rows. Spare lanes repeat the last.
  template <class Stored, class Power>
  FF_INLINE V sums_of(const Stored* source, Span rows, int first, Power power) const {
    const int last = length - kWidth;  // it may overlap the vector before it
    const V is_repeated = kept<T>(leading_ones(padded<T>(length) - length), splat<V>(T(1)));
    const auto raised = [&, mean = mean](const Stored* values) {
      prefetch(reinterpret_cast<std::uintptr_t>(values) + kPrefetchBytes);
      return power(mean.term(load_as<T>(values)), Unscaled{});
    };
    V sums[kWidth];
    for (int k = 0; k < kWidth; ++k) {
      const Stored* row = source + std::min(first + k, rows.length - 1) * rows.step;
      V sum = is_repeated == T(0) ? raised(row + last) : V{};
      for (int i = 0; i < last; i += kWidth) sum += raised(row + i);
      sums[k] = sum;
    }
    // Each round adds neighbouring lanes, and so fits two vectors into one.
    constexpr auto kEachLane = std::make_integer_sequence<int, kWidth>();
#pragma GCC unroll 4
    for (int count = kWidth / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
      for (int k = 0; k < count; ++k) {
        const V a = sums[2 * k], b = sums[2 * k + 1];
        sums[k] =
            shuffled<EveryOther<0>>(a, b, kEachLane) + shuffled<EveryOther<1>>(a, b, kEachLane);
      }
    }
    return sums[0];
  }
};

}  // namespace fastfuzzy
