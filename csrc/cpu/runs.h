// Moves runs between tensors and contiguous buffers that hold whole vectors of the arithmetic type.
// A run that already lies so in its tensor is used in place.
#pragma once

#include <array>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/half.h"
#include "cpu/walk.h"

namespace fastfuzzy {

template <class T, int kLength = kMaxRun>
struct alignas(64) Buffer {
  // The spare cache line keeps an array of buffers from landing in one cache set.
  T values[kLength + 64 / sizeof(T)];

  Buffer() {}  // left uninitialised
  FF_INLINE operator T*() { return values; }
};

template <class T>
constexpr int padded(int length) {
  return (length + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

template <class T>
FF_INLINE void fill_padding(T* run, int length, T value) {
  for (int i = length; i % kLanes<T>; ++i) run[i] = value;
}

template <class T>
FF_INLINE bool usable_in_place(const Operand& operand, Span span) {
  return span.step == 1 && span.length % kLanes<T> == 0 && size_of(operand.dtype) == sizeof(T);
}

// The hardware stops prefetching at each page's end, and while a program works in the cache.
FF_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

constexpr int kPrefetchBytes = 4096;  // how far ahead a loop over contiguous memory looks

// As a number, since it may lie past the tensor's end.
FF_INLINE std::uintptr_t address_of(const Operand& operand, Index offset) {
  return reinterpret_cast<std::uintptr_t>(operand.data) + offset * size_of(operand.dtype);
}

FF_INLINE void prefetch_all(std::uintptr_t address, Index bytes) {
  for (Index line = 0; line < bytes; line += 64) prefetch(address + line);
}

// If it converts a contiguous run, it prefetches the one that starts `next_run` later.
template <class T>
FF_NOINLINE void copy_in(const Operand& operand, Span span, T* __restrict buffer, Index next_run) {
  with_storage<T>(operand, [&](const auto* data) {
    const auto* source = data + span.offset;
    if (span.step == 0) {
      const Vec<T> value = splat<Vec<T>>(T(*source));
      for (int i = 0; i < span.length; i += kLanes<T>) store(buffer + i, value);
    } else if (span.step == 1) {
      const std::uintptr_t upcoming = address_of(operand, span.offset + next_run);
      const int whole = span.length / kLanes<T> * kLanes<T>;
      map_vectors(buffer, whole, [=](int i) {
        prefetch(upcoming + i * sizeof(*source));
        return load_as<T>(source + i);
      });
      convert(source + whole, buffer + whole, span.length - whole);
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < span.length; ++i) buffer[i] = T(source[i * span.step]);
    }
  });
  // Repeating the last value leaves the run's maximum as it is.
  fill_padding(buffer, span.length, buffer[span.length - 1]);
}

// Null without a mask. The padding is masked out.
template <class T>
FF_INLINE const std::uint8_t* read_mask(const Operand& mask, Span span, std::uint8_t* buffer) {
  if (!mask.data) return nullptr;
  const auto* source = static_cast<const std::uint8_t*>(mask.data) + span.offset;
  if (span.step == 1 && span.length % kLanes<T> == 0) return source;
  if (span.step == 0) {
    std::memset(buffer, *source, span.length);
  } else if (span.step == 1) {
    std::memcpy(buffer, source, span.length);
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < span.length; ++i) buffer[i] = source[i * span.step];
  }
  std::memset(buffer + span.length, 0, kLanes<T>);
  return buffer;
}

// A mask that leaves out only the padding.
FF_INLINE const std::uint8_t* leading_ones(int length) {
  static constexpr auto kOnesThenZeros = [] {
    std::array<std::uint8_t, kMaxRun + kVectorBytes> bytes{};
    for (int i = 0; i < kMaxRun; ++i) bytes[i] = 1;
    return bytes;
  }();
  return kOnesThenZeros.data() + kMaxRun - length;
}

// Calls `body` with a function that zeroes the masked-out lanes of the vector at an index.
template <class T, class Body>
FF_INLINE void with_mask(const std::uint8_t* mask, Body&& body) {
  if (mask) {
    body([mask](int i, Vec<T> values) { return kept<T>(mask + i, values); });
  } else {
    body([](int, Vec<T> values) { return values; });
  }
}

// Where to compute a run that write_run will then deliver.
template <class T>
FF_INLINE T* run_target(const Operand& operand, Span span, T* buffer) {
  const bool in_place = usable_in_place<T>(operand, span);
  return in_place ? static_cast<T*>(operand.data) + span.offset : buffer;
}

template <class T>
FF_NOINLINE void write_run(const Operand& operand, Span span, const T* run) {
  with_storage<T>(operand, [&](auto* data) {
    using Stored = std::remove_pointer_t<decltype(data)>;
    Stored* target = data + span.offset;
    if (static_cast<const void*>(target) == run) return;
    if (span.step == 1) return convert(run, target, span.length);
#pragma GCC unroll 8
    for (int i = 0; i < span.length; ++i) target[i * span.step] = Stored(run[i]);
  });
}

// As write_run, but with no call where the run is already there, or needs only a plain copy.
template <class T>
FF_INLINE void deliver_run(const Operand& operand, Span span, const T* run) {
  if (span.step != 1 || size_of(operand.dtype) != sizeof(T) || span.length < kLanes<T>) {
    return write_run(operand, span, run);
  }
  T* target = static_cast<T*>(operand.data) + span.offset;
  if (target == run) return;
  const int last = span.length - kLanes<T>;  // it may overlap the vector before it
  map_vectors(target, last, [run](int i) { return load(run + i); });
  store(target + last, load(run + last));
}

// Adds a run to one total, or lane by lane to as many.
template <class T>
FF_INLINE void add_run(const T* run, int length, double* totals, Index step) {
  if (step == 0) {
    const int whole = length / kLanes<T> * kLanes<T>;
    T sum = sum_vectors<T>(whole, [run](int i, int) { return load(run + i); });
    for (int i = whole; i < length; ++i) sum += run[i];
    *totals += sum;
  } else if (step == 1) {
    for (int i = 0; i < length; ++i) totals[i] += run[i];
  } else {
    for (int i = 0; i < length; ++i) totals[i * step] += run[i];
  }
}

// Page faults on a fresh output cost as much as the kernel that fills it. Huge pages make them
// rare.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  // Smaller blocks mostly come back from the allocator with their pages still in place.
  if (!data || bytes < Index{8 * kHugePage}) return;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline void prepare_output(const Operand& operand, Index elements) {
  advise_huge_pages(operand.data, elements * size_of(operand.dtype));
}

}  // namespace fastfuzzy
