// float16 and bfloat16 storage. Both round to nearest, ties to even.
#pragma once

#include "cpu/elementary.h"

namespace fastfuzzy {

struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;
  FF_INLINE explicit BFloat16(float value) {
    const auto wide = bit_cast<std::uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  FF_INLINE explicit operator float() const { return bit_cast<float>(std::uint32_t{bits} << 16); }
};

struct Float16 {
  std::uint16_t bits;

  Float16() = default;
#ifdef __F16C__
  FF_INLINE explicit Float16(float value) : bits(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)) {}
  FF_INLINE explicit operator float() const { return _cvtsh_ss(bits); }
#else
  FF_INLINE explicit Float16(float value) {
    const float magnitude = std::fabs(value);
    const auto wide = bit_cast<std::uint32_t>(magnitude);
    const std::uint32_t normal = (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    // Next to 0.5, floats lie as far apart as subnormal halves do, so the add does the rounding.
    const std::uint32_t subnormal = bit_cast<std::uint32_t>(magnitude + 0.5f) & 0x7ff;
    const std::uint32_t unsigned_bits = magnitude < 0x1p-14f   ? subnormal
                                        : magnitude < 65520.0f ? normal
                                        : value == value       ? 0x7c00
                                                               : 0x7e00;
    bits = unsigned_bits | (bit_cast<std::uint32_t>(value) >> 16 & 0x8000);
  }
  FF_INLINE explicit operator float() const {
    const std::uint32_t field = bits & 0x7fff;
    const std::uint32_t rebiased = (field << 13) + ((field >= 0x7c00 ? 224u : 112u) << 23);
    const float magnitude = field < 0x400 ? float(field) * 0x1p-24f : bit_cast<float>(rebiased);
    return bits & 0x8000 ? -magnitude : magnitude;
  }
#endif
};

// One vector of T from its storage.
template <class T, class Stored>
FF_INLINE Vec<T> load_as(const Stored* source) {
  if constexpr (std::is_same_v<T, Stored>) return load(source);
#ifdef __AVX2__
  if constexpr (sizeof(Stored) == 2) {
    typename VectorOf<long long, kVectorBytes / 16>::type bits;
    std::memcpy(&bits, source, sizeof bits);
    if constexpr (std::is_same_v<Stored, Float16>) return FF_VECTOR(cvtph_ps)(bits);
    return Vec<T>(FF_VECTOR(slli_epi32)(FF_VECTOR(cvtepu16_epi32)(bits), 16));
  }
#endif
  Vec<T> values;
  for (int lane = 0; lane < kLanes<T>; ++lane) values[lane] = T(source[lane]);
  return values;
}

template <class T, std::enable_if_t<std::is_floating_point_v<T>, int> = 0>
FF_INLINE void store_as(T* target, Vec<T> values) {
  store(target, values);
}

template <class Half, std::enable_if_t<sizeof(Half) == 2, int> = 0>
FF_INLINE void store_as(Half* target, Vec<float> values) {
  using Words = Vec<std::uint32_t>;
  typename VectorOf<std::uint16_t, kLanes<float>>::type halves;
  if constexpr (std::is_same_v<Half, BFloat16>) {
    const Words wide = Words(values), rounded = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    halves = __builtin_convertvector(values == values ? rounded : 0x7fc0, decltype(halves));
  } else {
#ifdef __AVX2__
    halves = decltype(halves)(FF_VECTOR(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int lane = 0; lane < kLanes<float>; ++lane) halves[lane] = Half(values[lane]).bits;
#endif
  }
  std::memcpy(static_cast<void*>(target), &halves, sizeof halves);
}

// Converts contiguous values.
template <class From, class To>
FF_INLINE void convert(const From* __restrict source, To* __restrict target, int length) {
  int whole = 0;
  if constexpr (sizeof(From) == 2) {
    whole = length / kLanes<To> * kLanes<To>;
    map_vectors(target, whole, [source](int i) { return load_as<To>(source + i); });
  } else if constexpr (sizeof(To) == 2) {
    whole = length / kLanes<From> * kLanes<From>;
    for (int i = 0; i < whole; i += kLanes<From>) store_as(target + i, load(source + i));
  }
  for (int i = whole; i < length; ++i) target[i] = To(source[i]);
}

// For an operand of a half type, calls `body` with its data as a typed pointer.
template <class T, class Body>
FF_INLINE void with_half(const Operand& operand, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (operand.dtype == DType::kFloat16) body(static_cast<Float16*>(operand.data));
    if (operand.dtype == DType::kBFloat16) body(static_cast<BFloat16*>(operand.data));
  }
}

// The same for any operand. T is the type of the arithmetic.
template <class T, class Body>
FF_INLINE void with_storage(const Operand& operand, Body&& body) {
  if (size_of(operand.dtype) < int(sizeof(T))) return with_half<T>(operand, body);
  body(static_cast<T*>(operand.data));
}

}  // namespace fastfuzzy
