// Each reducer as the kernel for clauses needs it: how it tallies a tile's terms, and the gradient
// by each of them.
#pragma once

#include "cpu/clause_tile.h"

namespace fastfuzzy {

// A state's three planes. A p-mean's s is not relative to its m until the tally is finished.
template <class V>
struct Planes {
  V m, s, n;
};

// What the reducers know of a tile's results, lane by lane.
template <class T>
struct Known {
  std::array<Scale<T, Vec<T>>, kTileVectors> scale;  // of m
  Rows<T> m, weight;
};

template <class T>
class PowerOfClauses {
  using V = Vec<T>;

 public:
  static constexpr T kStart = 0;
  static constexpr bool kHasScale = true;

  explicit PowerOfClauses(const Clauses& clauses)
      : mean_({clauses.p, clauses.reducer.eps, false, clauses.reducer.complemented,
               clauses.reducer.empty}) {}

  // With nothing known, the powers are not scaled.
  FF_INLINE void add(Planes<Rows<T>>& tally, Rows<T> terms, const Rows<T>& counts,
                     const Known<T>* known) const {
    each_vector([&](int k) {
      terms[k] = counts[k] != T(0) ? mean_.shift.lo(terms[k]) : V{};
      tally.m[k] = larger(tally.m[k], Elementary<V>::abs(terms[k]));
    });
    each_vector([&, powers = raised(terms, mean_.p, known)](int k) {
      tally.s[k] += powers[k], tally.n[k] += counts[k];
    });
  }

  template <class U>
  static FF_INLINE Planes<U> merge(Planes<U> a, Planes<U> b) {
    return {larger(a.m, b.m), a.s + b.s, a.n + b.n};
  }

  // Makes s relative to m. False if the powers have lost too much, and must be scaled.
  bool rescale(Planes<double>& total) const {
    if (total.m == 0) return true;
    // A real power's error grows with its logarithm.
    const double least = mean_.p.whole < 0 ? 0x1p-40 : 0x1p-90;
    const double scale = mean_.p.whole < 0 ? std::pow(total.m, double(mean_.p.value))
                                           : whole_power(total.m, mean_.p.whole);
    total.s /= scale;
    return scale > least && scale < 1 / least;
  }

  FF_INLINE V result(Planes<V> state) const { return mean_.result(state.m, state.s, state.n); }
  FF_INLINE V weight(Planes<V> state) const { return mean_.weight(state.s, state.n); }

  FF_INLINE Rows<T> by_terms(Rows<T> terms, const Known<T>& known) const {
    each_vector([&](int k) { terms[k] = mean_.shift.lo(terms[k]); });
    Rows<T> found = raised(terms, mean_.p_less_one, &known);
    each_vector([&](int k) { found[k] *= known.weight[k]; });
    return found;
  }

 private:
  // Past this, a power would magnify the rounding of a scale's inverse too much.
  static constexpr T kSteep = 32;

  static double whole_power(double base, int exponent) {
    return WholePower{exponent}(base, Divisor<double, double>{1});
  }

  FF_INLINE Rows<T> raised(Rows<T> terms, Exponent<T> exponent, const Known<T>* known) const {
    if (known && exponent.value > kSteep) {
      each_vector([&](int k) { terms[k] = known->scale[k].exact(terms[k]); });
    } else if (known) {
      each_vector([&](int k) { terms[k] = known->scale[k].quick(terms[k]); });
    }
    if (exponent.value > kMaxFixedPower) {  // subnormal powers are slow, and add nothing
      each_vector(
          [&](int k) { terms[k] = Elementary<V>::abs(terms[k]) < least_ ? V{} : terms[k]; });
    }
    if (exponent.whole < 0) {
      each_vector([&](int k) { terms[k] = Elementary<V>::pow(terms[k], exponent.value); });
      return terms;
    }
    Rows<T> powers;
    each_vector([&](int k) { powers[k] = exponent.whole & 1 ? terms[k] : splat<V>(T(1)); });
    for (int rest = exponent.whole >> 1; rest; rest >>= 1) {
      each_vector([&](int k) { terms[k] *= terms[k]; });
      if (rest & 1) each_vector([&](int k) { powers[k] *= terms[k]; });
    }
    return powers;
  }

  PowerMean<T> mean_;
  T least_ = T(std::pow(std::numeric_limits<T>::min(), 1 / double(mean_.p.value)));
};

template <class T>
class GeometricOfClauses {
  using V = Vec<T>;

 public:
  static constexpr T kStart = 0;
  static constexpr bool kHasScale = false;

  explicit GeometricOfClauses(const Clauses& clauses)
      : reducer_(clauses.reducer), shift_(reducer_.eps) {}

  FF_INLINE void add(Planes<Rows<T>>& tally, const Rows<T>& terms, const Rows<T>& counts,
                     const Known<T>*) const {
    each_vector([&](int k) {
      tally.s[k] += counts[k] != T(0) ? Elementary<V>::log(shift_.lo(terms[k])) : V{};
      tally.n[k] += counts[k];
    });
  }

  template <class U>
  static FF_INLINE Planes<U> merge(Planes<U> a, Planes<U> b) {
    return {U{}, a.s + b.s, a.n + b.n};
  }

  FF_INLINE V result(Planes<V> state) const {
    const V root = Elementary<V>::exp(state.s / state.n);
    return state.n == T(0)         ? splat<V>(T(reducer_.empty))
           : reducer_.complemented ? T(1) - root
                                   : root;
  }

  FF_INLINE V weight(Planes<V> state) const {
    const T gain = reducer_.complemented ? -shift_.slope : shift_.slope;
    return gain * Elementary<V>::exp(state.s / state.n) / state.n;
  }

  FF_INLINE Rows<T> by_terms(Rows<T> terms, const Known<T>& known) const {
    each_vector([&](int k) {
      const V t = shift_.lo(terms[k]);
      terms[k] = t == T(0) ? V{} : known.weight[k] / t;
    });
    return terms;
  }

 private:
  Reducer reducer_;
  Shift<T> shift_;
};

// Its m is the largest of sign times each term.
template <class T>
class ExtremeOfClauses {
  using V = Vec<T>;

 public:
  static constexpr T kStart = -std::numeric_limits<T>::infinity();
  static constexpr bool kHasScale = false;

  explicit ExtremeOfClauses(const Clauses& clauses)
      : reducer_(clauses.reducer), sign_(reducer_.kind == Reducer::kMinimum ? -1 : 1) {}

  FF_INLINE void add(Planes<Rows<T>>& tally, const Rows<T>& terms, const Rows<T>& counts,
                     const Known<T>*) const {
    each_vector([&](int k) {
      const V own = counts[k] != T(0) ? sign_ * terms[k] : splat<V>(kStart);
      const Planes<V> merged = merge<V>({tally.m[k], V{}, tally.n[k]}, {own, V{}, counts[k]});
      tally.m[k] = merged.m, tally.n[k] = merged.n;
    });
  }

  // A NaN wins, and stays.
  template <class U>
  static FF_INLINE Planes<U> merge(Planes<U> a, Planes<U> b) {
    const U m = maximum(a.m, b.m);
    return {m, U{}, (a.m < m ? U{} : a.n) + (b.m < m ? U{} : b.n)};
  }

  FF_INLINE V result(Planes<V> state) const {
    const V m = sign_ * state.m;
    const V root = T(1 - reducer_.eps) * (reducer_.complemented ? T(1) - m : m);
    return state.n == T(0) ? splat<V>(T(reducer_.empty)) : root + T(reducer_.offset);
  }

  FF_INLINE V weight(Planes<V> state) const {
    return T((reducer_.complemented ? -1 : 1) * (1 - reducer_.eps)) / state.n;
  }

  FF_INLINE Rows<T> by_terms(Rows<T> terms, const Known<T>& known) const {
    each_vector([&](int k) { terms[k] = sign_ * terms[k] < known.m[k] ? V{} : known.weight[k]; });
    return terms;
  }

 private:
  Reducer reducer_;
  T sign_;
};

}  // namespace fastfuzzy
