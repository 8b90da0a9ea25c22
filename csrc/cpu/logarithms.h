// The maths of logarithms of truths, which fastfuzzy/_ir/ops.py defines. Minus infinity is a truth
// of 0. Each result keeps its digits near 0, where the truth is nearly 1.
#pragma once

#include "cpu/truth_functions.h"

namespace fastfuzzy {

// The smaller of two numbers over the larger, given their logarithms. Equal infinities give 1.
template <class V>
FF_INLINE V lesser_share(V x, V y) {
  return Elementary<V>::exp(x == y ? V{} : -Elementary<V>::abs(x - y));
}

template <class V>
FF_INLINE V log_add(V x, V y) {
  return larger(x, y) + Elementary<V>::log1p(lesser_share(x, y));
}

template <class V>
FF_INLINE V log_or(V x, V y) {
  using Maths = Elementary<V>;
  const V not_x = Maths::not_exp(x), not_y = Maths::not_exp(y), falsity = not_x * not_y;
  const auto is_mostly_true = 2 * falsity < 1;
  const V excess = is_mostly_true ? -falsity : lesser_share(x, y) * (x > y ? not_x : not_y);
  return (is_mostly_true ? V{} : larger(x, y)) + Maths::log1p(excess);
}

template <class V>
FF_INLINE V log_not(V x) {
  using Maths = Elementary<V>;
  const V truth = Maths::exp(x), rounded = 1 - truth;
  const auto is_mostly_false = 2 * truth < 1;
  return Maths::log(is_mostly_false ? rounded : larger(Maths::not_exp(x), V{})) +
         (is_mostly_false ? (1 - rounded) - truth : V{});
}

template <class V>
FF_INLINE V log_sigmoid(V z) {
  using Maths = Elementary<V>;
  return (z > 0 ? V{} : z) - Maths::log1p(Maths::exp(-Maths::abs(z)));
}

template <class V>
FF_INLINE V ratio(V x, V y) {
  using T = std::decay_t<decltype(x[0])>;
  const V largest_gap = splat<V>(T(sizeof(T) == 4 ? 80 : 700));
  const V quotient = Elementary<V>::exp(smaller(x - y, largest_gap));
  return Elementary<V>::abs(y) == std::numeric_limits<T>::infinity() ? V{} : quotient;
}

}  // namespace fastfuzzy
