// The operator maths, shared by the CPU and CUDA kernels.
//
// T is float or double. V is T itself in CUDA and a SIMD vector of T on the CPU, so a choice
// between values is always a `?:`, never an `if`.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "launch.h"

#ifdef __CUDACC__
#define FF_INLINE __device__ __forceinline__
#else
#define FF_INLINE inline __attribute__((always_inline))
#endif

namespace fastfuzzy {

template <class V, class T>
FF_INLINE V splat(T value) {
  return value - V{};
}

// Drops a NaN in `b`. That is safe here: the same NaN reaches the result through the sum.
template <class V>
FF_INLINE V larger(V a, V b) {
  return b > a ? b : a;
}

// Elementary functions. cpu/simd.h specialises them for vectors.
template <class V>
struct Elementary {
  static FF_INLINE V abs(V x) { return std::fabs(x); }
  static FF_INLINE V sqrt(V x) { return std::sqrt(x); }
  static FF_INLINE V exp(V x) { return std::exp(x); }
  static FF_INLINE V multiply_add(V a, V b, V c) { return a * b + c; }
  static FF_INLINE V pow(V base, V exponent) {
#ifdef __CUDA_ARCH__
    return std::exp2(exponent * std::log2(base));
#else
    return std::pow(base, exponent);
#endif
  }
  // May be off by 2e-7 times the exponent.
  static FF_INLINE V rough_pow(V base, V exponent) {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<V, float>) return exp2f(exponent * __log2f(base));
#endif
    return pow(base, exponent);
  }
};

// ---- Connectives ----

template <class T>
struct Shift {
  T eps, slope;

  explicit Shift(double epsilon) : eps(T(epsilon)), slope(T(1 - epsilon)) {}

  // Its lo is this one's, times a factor.
  Shift times(double factor) const {
    Shift scaled = *this;
    scaled.eps *= T(factor), scaled.slope *= T(factor);
    return scaled;
  }

  template <class V>
  FF_INLINE V lo(V u) const {
    return slope * u + eps;
  }
  template <class V>
  FF_INLINE V hi(V u) const {
    return slope * u;
  }
  // 1 - hi(u), without the cancellation near u = 1.
  template <class V>
  FF_INLINE V below_one(V u) const {
    return lo(T(1) - u);
  }
};

template <class V>
struct Partials {
  V left, right;
};

// Each `value` is arranged so that rounding cannot take it out of [0, 1].
struct And {
  template <class T, class V>
  static FF_INLINE V value(Shift<T> shift, V u, V v) {
    return shift.lo(u) * shift.lo(v);
  }
  template <class T, class V>
  static FF_INLINE Partials<V> partials(Shift<T> shift, V u, V v) {
    return {shift.slope * shift.lo(v), shift.slope * shift.lo(u)};
  }
};

struct Or {
  // Sorted, so that swapped operands tie.
  template <class T, class V>
  static FF_INLINE V value(Shift<T> shift, V u, V v) {
    return in_order(shift, u > v ? u : v, u > v ? v : u);
  }
  template <class T, class V>
  static FF_INLINE V in_order(Shift<T> shift, V u, V v) {
    // Written out, or the compiler would fuse another product in each loop, and backward could
    // find a term that is larger than forward's maximum.
    const V a = shift.hi(u);
    return Elementary<V>::multiply_add(T(1) - a, shift.hi(v), a);
  }
  template <class T, class V>
  static FF_INLINE Partials<V> partials(Shift<T> shift, V u, V v) {
    return {shift.slope * shift.below_one(v), shift.slope * shift.below_one(u)};
  }
};

struct Reichenbach {
  template <class T, class V>
  static FF_INLINE V value(Shift<T> shift, V u, V v) {
    const V a = shift.lo(u);
    return (T(1) - a) + a * shift.hi(v);
  }
  template <class T, class V>
  static FF_INLINE Partials<V> partials(Shift<T> shift, V u, V v) {
    return {-shift.slope * shift.below_one(v), shift.slope * shift.lo(u)};
  }
};

struct Goguen {
  template <class T, class V>
  static FF_INLINE V value(Shift<T> shift, V u, V v) {
    const V a = shift.lo(u);
    return a <= v ? splat<V>(T(1)) : v / a;
  }
  template <class T, class V>
  static FF_INLINE V falsity(Shift<T> shift, V u, V v) {
    const V a = shift.lo(u), excess = (u - v) + shift.eps * (T(1) - u);  // a - v, unrounded
    return a <= v ? V{} : larger(excess, V{}) / a;
  }
  template <class T, class V>
  static FF_INLINE Partials<V> partials(Shift<T> shift, V u, V v) {
    const V a = shift.lo(u);
    return {a <= v ? V{} : -shift.slope * (v / a) / a, a <= v ? V{} : T(1) / a};
  }
};

struct Equiv {
  template <class T, class V>
  static FF_INLINE V value(Shift<T> shift, V u, V v) {
    return And::value(shift, Reichenbach::value(shift, u, v), Reichenbach::value(shift, v, u));
  }
  template <class T, class V>
  static FF_INLINE Partials<V> partials(Shift<T> shift, V u, V v) {
    const Partials<V> both =
        And::partials(shift, Reichenbach::value(shift, u, v), Reichenbach::value(shift, v, u));
    const Partials<V> forth = Reichenbach::partials(shift, u, v);
    const Partials<V> back = Reichenbach::partials(shift, v, u);
    return {both.left * forth.left + both.right * back.right,
            both.left * forth.right + both.right * back.left};
  }
};

template <class Body>
FF_INLINE void with_connective(ConnectiveKind kind, Body&& body) {
  switch (kind) {
    case ConnectiveKind::kAnd:
      return body(And{});
    case ConnectiveKind::kOr:
      return body(Or{});
    case ConnectiveKind::kReichenbach:
      return body(Reichenbach{});
    case ConnectiveKind::kGoguen:
      return body(Goguen{});
    case ConnectiveKind::kEquiv:
      return body(Equiv{});
  }
}

// ---- Powers of t / m ----

// Division by a row's largest term m, which is taken as 1 while every term is 0.
template <class T, class V = T>
struct Scale {
  V divisor, boost, inverse;

  static FF_INLINE Scale of(V m) {
    const V one = splat<V>(T(1));
    const V divisor = m == T(0) ? one : m;
    // The inverse of a subnormal number overflows.
    const V boost = divisor < T(0x1p-100) ? splat<V>(T(0x1p64)) : one;
    return {divisor, boost, one / (divisor * boost)};
  }
  // Gives exactly 1 for t = m, which a large exponent needs.
  FF_INLINE V exact(V t) const { return t / divisor; }
  FF_INLINE V quick(V t) const { return t * boost * inverse; }
};

// The same for an m that serves one term only, and so does not repay its inverse.
template <class T, class V>
struct Divisor {
  V divisor;

  static FF_INLINE Divisor of(V m) { return {m == T(0) ? splat<V>(T(1)) : m}; }
  FF_INLINE V exact(V t) const { return t / divisor; }
  FF_INLINE V quick(V t) const { return t / divisor; }
};

struct Unscaled {
  template <class V>
  FF_INLINE V exact(V t) const {
    return t;
  }
  template <class V>
  FF_INLINE V quick(V t) const {
    return t;
  }
};

template <int kExponent>
struct FixedPower {
  template <class V, class Scaling>
  FF_INLINE V operator()(V t, const Scaling& scale) const {
    if constexpr (kExponent == 0) {
      return splat<V>(1.0f);
    } else if constexpr (kExponent == 1) {
      return scale.quick(t);
    } else {
      const V half = FixedPower<kExponent / 2>{}(t, scale);
      return kExponent % 2 ? half * half * scale.quick(t) : half * half;
    }
  }
};

struct WholePower {
  int exponent;

  template <class V, class Scaling>
  FF_INLINE V operator()(V t, const Scaling& scale) const {
    V square = scale.exact(t);
    V product = exponent & 1 ? square : splat<V>(1.0f);
    for (int rest = exponent >> 1; rest; rest >>= 1) {
      square *= square;
      if (rest & 1) product *= square;
    }
    return product;
  }
};

template <class T, bool kSteep>
struct RealPower {
  T exponent;

  template <class V, class Scaling>
  FF_INLINE V operator()(V t, const Scaling& scale) const {
    if constexpr (kSteep) {
      return Elementary<V>::pow(scale.exact(t), exponent);
    } else {
      return Elementary<V>::rough_pow(scale.quick(t), exponent);
    }
  }
};

template <class T>
struct Exponent {
  T value;
  int whole;  // -1 unless the exponent is a whole number that fits

  // Past 1e30 every ratio under 1 has vanished, and float32 is about to overflow.
  explicit Exponent(double exponent)
      : value(T(exponent < 1e30 ? exponent : 1e30)),
        whole(exponent >= 0 && exponent < 0x1p31 && exponent == int(exponent) ? int(exponent)
                                                                              : -1) {}
};

constexpr int kMaxFixedPower = 8;

// What `body` makes of the FixedPower for a positive exponent, or false if there is none.
template <int kTry = 1, class T, class Body>
FF_INLINE bool with_fixed_power(Exponent<T> exponent, Body&& body) {
  if constexpr (kTry > kMaxFixedPower) {
    return false;
  } else {
    if (exponent.whole == kTry) return body(FixedPower<kTry>{});
    return with_fixed_power<kTry + 1>(exponent, body);
  }
}

// Calls `body` with the cheapest functor that computes (t / m)^exponent.
template <int kTry = 0, class T, class Body>
FF_INLINE void with_power(Exponent<T> exponent, Body&& body) {
  if constexpr (kTry <= kMaxFixedPower) {
    if (exponent.whole == kTry) return body(FixedPower<kTry>{});
    with_power<kTry + 1>(exponent, body);
  } else if (exponent.whole > 0) {
    body(WholePower{exponent.whole});
  } else if (exponent.value < 16) {
    body(RealPower<T, false>{exponent.value});
  } else {
    body(RealPower<T, true>{exponent.value});
  }
}

// ---- p-means ----

// Part of a row: m = max |t|, s = sum of (t / m)^p, and n terms. R = m (s / n)^(1 / p).
template <class T>
struct Moments {
  T m;
  double s;
  Index n;
};

// The p-th root of a row's mean power.
template <class T>
struct Root {
  int whole_p;
  T inverse_p;

  explicit Root(double p)
      : whole_p(Exponent<T>(p).whole), inverse_p(T(1 / Exponent<double>(p).value)) {}

  template <class V>
  FF_INLINE V operator()(V mean) const {
    if (whole_p == 1) return mean;
    return whole_p == 2 ? Elementary<V>::sqrt(mean) : Elementary<V>::pow(mean, inverse_p);
  }

  // dR/dt = weight * (t / m)^(p - 1)
  template <class V>
  FF_INLINE V weight(V s, V n) const {
    return whole_p == 1 ? T(1) / n : (*this)(s / n) / s;
  }
};

template <class T>
struct PowerMean {
  Shift<T> shift;
  Exponent<T> p, p_less_one;
  Root<T> root;
  T input_sign, input_base, output_sign, output_base, empty;

  explicit PowerMean(const PMean& spec)
      : shift(spec.eps),
        p(spec.p),
        p_less_one(spec.p - 1),
        root(spec.p),
        input_sign(spec.flip_input ? -1 : 1),
        input_base(spec.flip_input),
        output_sign(spec.flip_output ? -1 : 1),
        output_base(spec.flip_output),
        empty(T(spec.empty)) {}

  template <class V>
  FF_INLINE V term(V u) const {
    return shift.lo(input_sign * u + input_base);
  }

  // Restates `total` against a larger m, with the factor computed in Precision.
  template <class Precision = T>
  FF_INLINE void rescale(Moments<T>& total, T m) const {
    if (!(m > total.m)) return;
    if (total.m > 0) {
      total.s *= Elementary<Precision>::pow(Precision(total.m) / Precision(m), p.value);
    }
    total.m = m;
  }

  template <class Precision = T>
  FF_INLINE Moments<T> merge(Moments<T> a, Moments<T> b) const {
    const bool a_leads = a.m > b.m;
    const Moments<T> leader = a_leads ? a : b;
    Moments<T> other = a_leads ? b : a;
    rescale<Precision>(other, leader.m);
    return {leader.m, leader.s + other.s, a.n + b.n};
  }

  template <class V>
  FF_INLINE V result(V m, V s, V n) const {
    return n == T(0) ? splat<V>(empty) : output_sign * (m * root(s / n)) + output_base;
  }

  // d result / d u = weight * (t / m)^(p - 1)
  template <class V>
  FF_INLINE V weight(V s, V n) const {
    return output_sign * input_sign * shift.slope * root.weight(s, n);
  }
};

}  // namespace fastfuzzy
