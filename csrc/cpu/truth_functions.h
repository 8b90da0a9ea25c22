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
FF_INLINE V log_sigmoid(V z) {
  using Maths = Elementary<V>;
  return (z > 0 ? V{} : z) - Maths::log(1 + Maths::exp(-Maths::abs(z)));
}

}  // namespace fastfuzzy
