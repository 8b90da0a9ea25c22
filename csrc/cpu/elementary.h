// Roots, logarithms and powers of SIMD vectors.
#pragma once

#include "cpu/simd.h"

namespace fastfuzzy {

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

  // A number too large for the rounder stays, and is then off by at most a half.
  static FF_INLINE V nearest_whole(V x) {
    return abs(x) < kRounder / 3 ? (x + kRounder) - kRounder : x;
  }

  static FF_INLINE V sqrt(V x) {
    for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
  }

  static FF_INLINE V multiply_add(V a, V b, V c) {
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4) return FF_VECTOR(fmadd_ps)(a, b, c);
    if constexpr (sizeof(T) == 8) return FF_VECTOR(fmadd_pd)(a, b, c);
#endif
    return a * b + c;
  }

  static FF_INLINE V log(V x) {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) return T(kLn2) * log2_by_instructions(x);
#endif
    const V irregular = x == T(0)  ? splat<V>(-Limits::infinity())
                        : x > T(0) ? x
                                   : splat<V>(Limits::quiet_NaN());
    const auto is_huge = x > T(0x1p60);  // for `log2`
    const V bits = log2(is_huge ? x * T(0x1p-66) : x) + (is_huge ? splat<V>(T(66)) : V{});
    return (x > T(0)) & (x <= Limits::max()) ? T(kLn2) * bits : irregular;
  }

  // log(1 + x) for x up to 1. It adds back what rounding took from the sum.
  static FF_INLINE V log1p(V x) {
    const V rounded = T(1) + x;
    return log(rounded) + (x - (rounded - T(1)));
  }

  static FF_INLINE V exp(V x) { return exp2(T(1 / kLn2) * x); }

  // 1 - exp(x), which keeps its digits near x = 0.
  static FF_INLINE V not_exp(V x) {
    const V y = T(1 / kLn2) * x;
    return abs(y) < T(0.5) ? T(0) - y * exp2_slope(y) : T(1) - exp2(y);
  }

  // For bases up to 1, which is all that a ratio to the maximum needs. Negative ones give NaN.
  static FF_INLINE V pow(V base, T exponent) {
#ifdef __AVX512F__
    if constexpr (sizeof(T) == 4) {
      const V y = exponent * log2_by_instructions(base);
      const V fraction = _mm512_reduce_ps(y, _MM_FROUND_TO_NEAREST_INT);
      return _mm512_scalef_ps(exp2_near_zero(fraction), y - fraction);
    }
#endif
    const V at_zero = splat<V>(exponent > 0 ? T(0) : Limits::infinity());
    const V irregular = base == T(0) ? at_zero : splat<V>(Limits::quiet_NaN());
    return base > T(0) ? exp2(exponent * log2(base)) : irregular;
  }
  static FF_INLINE V rough_pow(V base, T exponent) { return pow(base, exponent); }

 private:
  // Polynomials for float, fitted to log2(1 + z) / z and to (2^r - 1) / r. They err by about an
  // ulp.
  static constexpr float kLog2[] = {1.44269502f,   -0.721348345f, 0.48090297f,
                                    -0.360583991f, 0.28817901f,   -0.242586926f,
                                    0.216279671f,  -0.174888283f, 0.0788584277f};
  static constexpr float kExp2[] = {0.693147182f,   0.240226477f,   0.0555035993f,
                                    0.00961850584f, 0.00133908063f, 0.000153264715f};

  template <int kCount>
  static FF_INLINE V polynomial(const float (&coefficients)[kCount], V x) {
    V value = splat<V>(T(coefficients[kCount - 1]));
#pragma GCC unroll 16
    for (int k = kCount - 2; k >= 0; --k) value = value * x + T(coefficients[k]);
    return value;
  }

  // Of 2^e f, with f from 0.75 to 1.5. For double, ln f = 2 atanh((f - 1) / (f + 1)).
  static FF_INLINE V log2_from(V e, V f) {
    if constexpr (sizeof(T) == 4) return e + (f - T(1)) * polynomial(kLog2, f - T(1));
    const V z = (f - T(1)) / (f + T(1));
    return e + z * atanh_series<0>(z * z);
  }

#ifdef __AVX512F__
  // For float. These instructions deal with zeros, subnormal and negative numbers by themselves.
  static FF_INLINE V log2_by_instructions(V x) {
    const auto unsigned_or_nan = _MM_MANTISSA_SIGN_ENUM(_MM_MANT_SIGN_zero | _MM_MANT_SIGN_nan);
    const V f = _mm512_getmant_ps(x, _MM_MANT_NORM_p75_1p5, unsigned_or_nan);
    return log2_from(_mm512_getexp_ps(x) - _mm512_getexp_ps(f), f);
  }
#endif

  // (2^r - 1) / r, for r from -0.5 to 0.5.
  static FF_INLINE V exp2_slope(V r) {
    if constexpr (sizeof(T) == 4) return polynomial(kExp2, r);
    return exp_series<1>(r);
  }

  static FF_INLINE V exp2_near_zero(V r) { return T(1) + r * exp2_slope(r); }

  // For numbers up to 2^63.
  static FF_INLINE V log2(V x) {
    constexpr int kBias = Limits::max_exponent - 1;
    const Bits one = Bits(splat<V>(T(1))), low = Bits(splat<V>(T(0.75)));
    const Bits bits = Bits(x * T(0x1p64));  // lifts subnormal numbers
    const Bits biased = (bits + (one - low)) >> kMantissa;
    const V f = V(bits + one - (biased << kMantissa));
    const V e = V(biased + Bits(splat<V>(kRounder))) - (kRounder + T(kBias + 64));
    return log2_from(e, f);
  }

  static FF_INLINE V exp2(V y) {
    // At the lower bound the exponent field is zero, and so is the result.
    const V lowest = splat<V>(T(Limits::min_exponent - 2)),
            highest = splat<V>(T(Limits::max_exponent));
    y = larger(y, lowest);
    y = smaller(y, highest);
    const V rounded = y + kRounder;
    const V whole_power = V((Bits(rounded) << kMantissa) + Bits(splat<V>(T(1))));
    return whole_power * exp2_near_zero(y - (rounded - kRounder));
  }

  // Both Taylor series for double stop where the next term is under half an ulp.
  template <int k>
  static FF_INLINE V atanh_series(V z_squared) {
    constexpr T kCoefficient = T(2 / (kLn2 * (2 * k + 1)));
    if constexpr (k == 11) {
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
    if constexpr (k == 13) {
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

}  // namespace fastfuzzy
