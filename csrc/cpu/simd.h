// SIMD vectors from the GCC and Clang vector extension: 64 bytes with AVX-512, 32 with AVX2, and
// else 16, which the compiler maps to SSE2, NEON or whatever the target has.
#pragma once

#include <algorithm>
#include <cstring>

#ifdef __AVX2__
// GCC 12 warns of the values that its own header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "fuzzy_math.h"

// For a function with hot loops in lambdas: left as calls, they reload their captures at each step.
#define FF_FLATTEN __attribute__((flatten))
#define FF_NOINLINE __attribute__((noinline))

namespace fastfuzzy {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define FF_VECTOR(intrinsic) _mm512_##intrinsic
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define FF_VECTOR(intrinsic) _mm256_##intrinsic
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

// GCC would compare and blend. The instructions treat a NaN just as `larger` does.
#ifdef __AVX2__
FF_INLINE Vec<float> larger(Vec<float> a, Vec<float> b) { return FF_VECTOR(max_ps)(b, a); }
FF_INLINE Vec<double> larger(Vec<double> a, Vec<double> b) { return FF_VECTOR(max_pd)(b, a); }
FF_INLINE Vec<float> smaller(Vec<float> a, Vec<float> b) { return FF_VECTOR(min_ps)(b, a); }
FF_INLINE Vec<double> smaller(Vec<double> a, Vec<double> b) { return FF_VECTOR(min_pd)(b, a); }
#endif

template <class V>
FF_INLINE V smaller(V a, V b) {
  return b < a ? b : a;
}

// Zeroes the lanes whose bytes are 0.
template <class T>
FF_INLINE Vec<T> kept(const std::uint8_t* bytes, Vec<T> values) {
#ifdef __AVX2__
  __m128i narrow{};
  std::memcpy(&narrow, bytes, kLanes<T>);
#endif
#if defined(__AVX512F__)
  const __mmask16 mask = _mm_test_epi8_mask(narrow, narrow);
  if constexpr (sizeof(T) == 4) return _mm512_maskz_mov_ps(mask, values);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_mov_pd(mask, values);
#elif defined(__AVX2__)
  const auto wide = sizeof(T) == 4 ? _mm256_cvtepu8_epi32(narrow) : _mm256_cvtepu8_epi64(narrow);
  return Flags<T>(wide) > 0 ? values : Vec<T>{};
#else
  Flags<T> wide;
  for (int lane = 0; lane < kLanes<T>; ++lane) wide[lane] = bytes[lane];
  return wide > 0 ? values : Vec<T>{};
#endif
}

// Combines a vector's two halves until one lane is left.
template <class V, class Combine>
FF_INLINE auto fold(V vector, Combine combine) {
  using T = std::decay_t<decltype(vector[0])>;
  constexpr int kCount = sizeof(V) / sizeof(T);
  if constexpr (kCount == 2) {
    return combine(vector[0], vector[1]);
  } else {
    typename VectorOf<T, kCount / 2>::type halves[2];
    std::memcpy(halves, &vector, sizeof halves);
    return fold(combine(halves[0], halves[1]), combine);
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

// So many terms are summed one after another in T. Equal terms all round the same way.
constexpr int kChain = 32;

// The sum of term(i, chain) for each vector below `length`. Four chains hide the adds' latency.
template <class T, class Term>
FF_INLINE Vec<T> sum_by_lane(int length, Term term) {
  constexpr int kStep = kLanes<T>;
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
  return total;
}

template <class T, class Term>
FF_INLINE T sum_vectors(int length, Term term) {
  return sum_lanes(sum_by_lane<T>(length, term));
}

}  // namespace fastfuzzy
