// A pack is the 16 bytes of neighbouring elements that one thread handles at a time. It moves in
// one instruction where it is whole, contiguous and aligned, and element by element elsewhere, so
// each operand gets the best that its own layout allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>

#include "fuzzy_math.h"

namespace fastfuzzy::cuda {

template <class Stored>
using Arithmetic = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

template <class Stored>
constexpr int kPackOf = 16 / sizeof(Stored);

// Held as words, so that nothing has to wait for a load until an element is used.
template <class Stored, int kCount>
struct alignas(sizeof(Stored) * kCount) Pack {
  static constexpr int kBytes = sizeof(Stored) * kCount;
  using Word = std::conditional_t<kBytes == 2, std::uint16_t, std::uint32_t>;
  Word words[kBytes / sizeof(Word)];

  FF_INLINE Stored operator[](int i) const {
    Stored element;
    memcpy(static_cast<void*>(&element), reinterpret_cast<const char*>(words) + i * sizeof(Stored),
           sizeof(Stored));
    return element;
  }
  FF_INLINE void set(int i, Stored element) {
    memcpy(reinterpret_cast<char*>(words) + i * sizeof(Stored), &element, sizeof(Stored));
  }

  static FF_INLINE bool is_wide(const Stored* address, Index step, int count) {
    return step == 1 && count == kCount && reinterpret_cast<std::uintptr_t>(address) % kBytes == 0;
  }

  // Elements from `count` on are zero.
  static FF_INLINE Pack load(const Stored* source, Index step, int count) {
    if (is_wide(source, step, count)) return *reinterpret_cast<const Pack*>(source);
    Pack pack{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) pack.set(i, source[i * step]);
    }
    return pack;
  }

  FF_INLINE void store(Stored* target, Index step, int count) const {
    if (is_wide(target, step, count)) {
      __stcs(reinterpret_cast<uint4*>(target), uint4{words[0], words[1], words[2], words[3]});
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) target[i * step] = (*this)[i];
    }
  }
};

// Which elements of a pack count: those within `count` that the mask, if any, lets through.
template <int kCount>
FF_INLINE Pack<std::uint8_t, kCount> load_flags(const std::uint8_t* mask, Index offset, Index step,
                                                int count) {
  using Flags = Pack<std::uint8_t, kCount>;
  if (mask) return Flags::load(mask + offset, step, count);
  const std::uint64_t ones = count ? 0x0101010101010101u >> (64 - 8 * count) : 0;
  Flags flags;
  memcpy(&flags, &ones, sizeof flags);
  return flags;
}

// A row's result is stored as the input is, or as the arithmetic type under autocast.
template <class Stored>
struct RowValues {
  using T = Arithmetic<Stored>;
  void* data;
  bool narrow;

  explicit RowValues(const Operand& operand)
      : data(operand.data), narrow(size_of(operand.dtype) == sizeof(Stored)) {}

  FF_INLINE T get(Index i) const {
    return narrow ? T(static_cast<Stored*>(data)[i]) : static_cast<T*>(data)[i];
  }
  FF_INLINE void set(Index i, T value) const {
    if (narrow) {
      static_cast<Stored*>(data)[i] = Stored(value);
    } else {
      static_cast<T*>(data)[i] = value;
    }
  }
};

// Calls `body` with a value of the type that a dtype is stored as.
template <class Body>
void with_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kFloat16:
      return body(__half{});
    case DType::kBFloat16:
      return body(__nv_bfloat16{});
    default:
      throw std::runtime_error("fastfuzzy: truth values must be floating point");
  }
}

}  // namespace fastfuzzy::cuda
