// SIMD vectors from the GCC and Clang vector extension: 32 bytes with AVX2, else 16, which the
// compiler maps to SSE2, NEON or whatever the target has.
#pragma once

#include <algorithm>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "fuzzy_math.h"

// For a function with hot loops in lambdas: left as calls, they reload their captures at each step.
#define FF_FLATTEN __attribute__((flatten))
#define FF_NOINLINE __attribute__((noinline))

namespace fastfuzzy::FF_TARGET {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;
// What comparing two Vec<T> gives: each lane is all ones or zero.
template <class T>
using Flags = decltype(Vec<T>{} < Vec<T>{});

template <class To, class From>
FF_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
FF_INLINE Vec<T> load(const T* source) {
  Vec<T> vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class T>
FF_INLINE void store(T* target, Vec<T> vector) {
  // A typed store, unlike memcpy, tells the compiler that no pointer or count has changed.
  typedef T Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(target) = vector;
}

template <class T>
FF_INLINE Flags<T> load_flags(const std::uint8_t* bytes) {
  Flags<T> wide;
#ifdef __AVX2__
  std::int64_t packed = 0;
  std::memcpy(&packed, bytes, kLanes<T>);
  const __m128i narrow = _mm_cvtsi64_si128(packed);
  wide = Flags<T>(sizeof(T) == 4 ? _mm256_cvtepu8_epi32(narrow) : _mm256_cvtepu8_epi64(narrow));
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) wide[lane] = bytes[lane];
#endif
  return wide > 0;
}

// Folds the lanes pairwise.
template <int kFirst = 0, int kCount = 0, class V, class Combine>
FF_INLINE auto fold(V vector, Combine combine) {
  constexpr int kWidth = kCount ? kCount : int(sizeof(V) / sizeof(vector[0]));
  if constexpr (kWidth == 1) {
    return vector[kFirst];
  } else {
    return combine(fold<kFirst, kWidth / 2>(vector, combine),
                   fold<kFirst + kWidth / 2, kWidth / 2>(vector, combine));
  }
}

template <class V>
FF_INLINE auto sum_lanes(V vector) {
  return fold(vector, [](auto a, auto b) { return a + b; });
}

template <class V>
FF_INLINE auto max_lanes(V vector) {
  return fold(vector, [](auto a, auto b) { return larger(a, b); });
}

// Stores value(0), value(kLanes), ... below `length`. Four are computed before any is stored, so
// that the compiler may interleave their long chains of dependent instructions.
template <class T, class Value>
FF_INLINE void map_vectors(T* target, int length, Value value) {
  constexpr int kStep = kLanes<T>;
  int i = 0;
  for (; i + 4 * kStep <= length; i += 4 * kStep) {
    const Vec<T> a = value(i), b = value(i + kStep);
    const Vec<T> c = value(i + 2 * kStep), d = value(i + 3 * kStep);
    store(target + i, a);
    store(target + i + kStep, b);
    store(target + i + 2 * kStep, c);
    store(target + i + 3 * kStep, d);
  }
  for (; i < length; i += kStep) store(target + i, value(i));
}

// The sum of term(i, chain) for each vector below `length`. Four chains hide the adds' latency.
// They are kept short, because equal terms all round the same way.
template <class T, class Term>
FF_INLINE T sum_vectors(int length, Term term) {
  constexpr int kStep = kLanes<T>;
  constexpr int kChain = 32;
  Vec<T> total{};
  for (int i = 0; i < length;) {
    const int end = std::min(length, i + 4 * kChain * kStep);
    Vec<T> a{}, b{}, c{}, d{};
    for (; i + 4 * kStep <= end; i += 4 * kStep) {
      a += term(i, 0);
      b += term(i + kStep, 1);
      c += term(i + 2 * kStep, 2);
      d += term(i + 3 * kStep, 3);
    }
    for (; i < end; i += kStep) a += term(i, 0);
    total += (a + b) + (c + d);
  }
  return sum_lanes(total);
}

template <class T>
struct VectorElementary {
  using V = Vec<T>;
  using Bits = typename VectorOf<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>,
                                 kLanes<T>>::type;
  using Limits = std::numeric_limits<T>;
  static constexpr int kMantissa = Limits::digits - 1;
  static constexpr double kLn2 = 0.693147180559945309417;
  // Adding this to a small number leaves its nearest integer in the low bits.
  static constexpr T kRounder = T(3) * T(Index{1} << (kMantissa - 1));

  static FF_INLINE V abs(V x) { return V(Bits(x) & ~Bits(splat<V>(T(-0.0)))); }

  static FF_INLINE V sqrt(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }

  static FF_INLINE V multiply_add(V a, V b, V c) {
#ifdef __FMA__
    if constexpr (sizeof(T) == 4) return _mm256_fmadd_ps(a, b, c);
    if constexpr (sizeof(T) == 8) return _mm256_fmadd_pd(a, b, c);
#endif
    return a * b + c;
  }

  // For positive numbers up to 2^63. Others give NaN.
  static FF_INLINE V log(V x) {
    return x > T(0) ? T(kLn2) * log2(x) : splat<V>(Limits::quiet_NaN());
  }

  // For bases up to 1, which is all that a ratio to the maximum needs. Negative ones give NaN.
  static FF_INLINE V pow(V base, T exponent) {
    const V at_zero = splat<V>(exponent > 0 ? T(0) : Limits::infinity());
    const V irregular = base == T(0) ? at_zero : splat<V>(Limits::quiet_NaN());
    return base > T(0) ? exp2(exponent * log2(base)) : irregular;
  }
  static FF_INLINE V rough_pow(V base, T exponent) { return pow(base, exponent); }

 private:
  // x = 2^e f with f within a factor sqrt(2) of 1, and ln f = 2 atanh((f - 1) / (f + 1)).
  static FF_INLINE V log2(V x) {
    constexpr int kBias = Limits::max_exponent - 1;
    const Bits one = Bits(splat<V>(T(1))), low = Bits(splat<V>(T(0.707106781186547524401)));
    const Bits bits = Bits(x * T(0x1p64));  // lifts subnormal numbers
    const Bits biased = (bits + (one - low)) >> kMantissa;
    const V f = V(bits + one - (biased << kMantissa));
    const V e = V(biased + Bits(splat<V>(kRounder))) - (kRounder + T(kBias + 64));
    const V z = (f - T(1)) / (f + T(1));
    return e + z * atanh_series<0>(z * z);
  }

  static FF_INLINE V exp2(V y) {
    // At the lower bound the exponent field is zero, and so is the result.
    const V lowest = splat<V>(T(Limits::min_exponent - 2)),
            highest = splat<V>(T(Limits::max_exponent));
    y = larger(y, lowest);
    y = y > highest ? highest : y;
    const V rounded = y + kRounder;
    const V whole_power = V((Bits(rounded) << kMantissa) + Bits(splat<V>(T(1))));
    return whole_power * exp_series<0>(y - (rounded - kRounder));
  }

  // Both Taylor series stop where the next term is under half an ulp.
  template <int k>
  static FF_INLINE V atanh_series(V z_squared) {
    constexpr T kCoefficient = T(2 / (kLn2 * (2 * k + 1)));
    if constexpr (k == (sizeof(T) == 4 ? 4 : 10)) {
      return splat<V>(kCoefficient);
    } else {
      return kCoefficient + z_squared * atanh_series<k + 1>(z_squared);
    }
  }

  static constexpr double exp_coefficient(int k) {
    return k ? exp_coefficient(k - 1) * kLn2 / k : 1;
  }

  template <int k>
  static FF_INLINE V exp_series(V r) {
    constexpr T kCoefficient = T(exp_coefficient(k));
    if constexpr (k == (sizeof(T) == 4 ? 7 : 13)) {
      return splat<V>(kCoefficient);
    } else {
      return kCoefficient + r * exp_series<k + 1>(r);
    }
  }
};

template <>
struct Elementary<Vec<float>> : VectorElementary<float> {};
template <>
struct Elementary<Vec<double>> : VectorElementary<double> {};

}  // namespace fastfuzzy::FF_TARGET
