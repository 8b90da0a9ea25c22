// The maths of the ops that only formulas have, and so the CUDA kernels do not share.
// fastfuzzy/_ir/ops.py defines them. A NaN in any truth value gives a NaN.
#pragma once

#include "cpu/elementary.h"

namespace fastfuzzy {

template <class V>
FF_INLINE V minimum(V u, V v) {
  return v != v ? v : smaller(u, v);
}

template <class V>
FF_INLINE V maximum(V u, V v) {
  return v != v ? v : larger(u, v);
}

template <class V, class T>
FF_INLINE V residuum(V u, V v, V otherwise, T held) {
  return u <= v ? splat<V>(held) : u > v ? otherwise : u + v;
}

template <class V>
FF_INLINE V and_luk(V u, V v) {
  return larger(u + v - 1, V{});
}

template <class V>
FF_INLINE V or_luk(V u, V v) {
  return smaller(u + v, V{} + 1);
}

template <class T>
struct Gate {
  T at_tie, elsewhere;

  Gate(double tie, double sign) : at_tie(T(tie * sign)), elsewhere(T(sign)) {}

  template <class V>
  FF_INLINE V operator()(V w, V x, V y) const {
    return x < y ? V{} : x == y ? w * at_tie : w * elsewhere;
  }
};

// Near 1 it adds back what rounding took from 1 - hi(v).
template <class T, class V>
FF_INLINE V log_of_pair(Shift<T> shift, V u, V v) {
  const V gap = shift.hi(v), rounded = T(1) - gap;
  const auto is_near_one = u > v;
  return Elementary<V>::log(is_near_one ? rounded : shift.lo(u)) +
         (is_near_one ? (T(1) - rounded) - gap : V{});
}

// Of scale z + offset. All kernels call this one loop, and so their truths tie alike.
template <class T>
FF_FLATTEN FF_NOINLINE void sigmoids(const T* z, T scale, T offset, int length, T* out) {
  map_vectors(out, length, [=](int i) {
    return 1 / (1 + Elementary<Vec<T>>::exp(-scale * load(z + i) - offset));
  });
}

template <class V>
FF_INLINE V any_power(V x, V exponent) {
  using Maths = Elementary<V>;
  const V size = Maths::exp(exponent * Maths::log(Maths::abs(x))), one = V{} + 1;
  const V rest = Maths::abs(exponent - 2 * Maths::nearest_whole(exponent / 2));
  const V sign = rest == 0 ? one : rest == 1 ? -one : Maths::log(-one);
  return exponent == 0 ? one : x < 0 ? sign * size : size;
}

// Calls `body` with the cheapest functor that raises any number to this power.
template <class T, class Body>
FF_INLINE void with_any_power(T exponent, Body&& body) {
  using V = Vec<T>;
  using Maths = Elementary<V>;
  if (exponent == 1) return body([](V x) { return x; });
  if (exponent == 2) return body([](V x) { return x * x; });
  if (exponent == T(0.5)) return body([](V x) { return Maths::sqrt(x); });
  if (exponent == T(-0.5)) return body([](V x) { return T(1) / Maths::sqrt(x); });
  if (exponent != std::floor(exponent) || !(std::fabs(exponent) <= 64)) {
    return body([exponent](V x) { return any_power(x, splat<V>(exponent)); });
  }
  body([whole = WholePower{int(std::fabs(exponent))}, inverts = exponent < 0](V x) {
    return whole(inverts ? T(1) / x : x, Unscaled{});
  });
}

}  // namespace fastfuzzy
