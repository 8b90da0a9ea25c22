// Short rows, turned so that each lane has a row of its own. A tile holds one run for each place
// along the rows, and moves to and from its tensor by shuffles in registers.
#pragma once

#include <memory>
#include <utility>

#include "cpu/runs.h"

namespace fastfuzzy {

// Lane i of the result is lane Pick::lane(i) of a and b, laid end to end.
template <class Pick, class V, int... kLane>
FF_INLINE V shuffled(V a, V b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(kLane)...});
#endif
}

// Riffling kCount vectors as one deck moves the value at k to 2k, modulo the deck's size less one.
// Doing so once for each halving of the lanes transposes kLanes rows of kCount values.
template <class T, int kCount>
struct Deck {
  static constexpr int kWidth = kLanes<T>, kHalf = kWidth / 2;
  Vec<T> vectors[kCount];

  FF_INLINE void to_columns() {
#pragma GCC unroll 4
    for (int width = kWidth; width > 1; width /= 2) *this = riffled(kEachVector);
  }
  FF_INLINE void to_rows() {
#pragma GCC unroll 4
    for (int width = kWidth; width > 1; width /= 2) *this = dealt(kEachVector);
  }

 private:
  static constexpr auto kEachVector = std::make_integer_sequence<int, kCount>();
  static constexpr auto kEachLane = std::make_integer_sequence<int, kWidth>();

  // Alternates between one half of each of two vectors.
  template <int kFirstHalf, int kSecondHalf>
  struct Zip {
    static constexpr int lane(int i) {
      return i / 2 + (i % 2 ? kWidth + kSecondHalf * kHalf : kFirstHalf * kHalf);
    }
  };
  // The even or odd lanes of one vector, and then those of another.
  template <int kFirstParity, int kSecondParity>
  struct Unzip {
    static constexpr int lane(int i) { return 2 * i + (i < kHalf ? kFirstParity : kSecondParity); }
  };

  template <int... k>
  FF_INLINE Deck riffled(std::integer_sequence<int, k...>) const {
    return {{shuffled<Zip<k % 2, (k + kCount) % 2>>(vectors[k / 2], vectors[(k + kCount) / 2],
                                                    kEachLane)...}};
  }
  template <int... k>
  FF_INLINE Deck dealt(std::integer_sequence<int, k...>) const {
    return {{shuffled<Unzip<2 * k / kCount, (2 * k + 1) / kCount>>(
        vectors[2 * k % kCount], vectors[(2 * k + 1) % kCount], kEachLane)...}};
  }
};

// Rows shorter than a vector must follow each other with no gaps.
constexpr bool can_tile(Index depth, Index row_step, int lanes) {
  return depth >= lanes ? row_step >= depth : row_step == depth;
}

template <class T>
class Tile {
  static constexpr int kWidth = kLanes<T>;

 public:
  // The spare cache line keeps the runs from landing in one cache set.
  Tile(int depth, int longest_run)
      : depth_(depth),
        pitch_(padded<T>(longest_run) + 64 / sizeof(T)),
        memory_(new Vec<T>[depth * pitch_ / kWidth + depth]) {}

  T* run(int place) const { return reinterpret_cast<T*>(memory_.get()) + place * pitch_; }

  // `rows` is the span of the first run.
  FF_NOINLINE void read(const Operand& operand, Span rows) const {
    const int whole = rows.length / kWidth * kWidth;
    with_storage<T>(operand, [&](const auto* data) {
      const auto* source = data + rows.offset;
      if constexpr (std::is_same_v<decltype(source), const T*>) {
        turn<true>(const_cast<T*>(source), rows.step, 0, whole);
      } else {
        for (int first = 0; first < whole; first += kWidth) {
          for_each_stretch(rows.step, first, [&](Index at, T* wide, int length) {
            convert(source + at, wide, length);
          });
          turn<true>(widened(), depth_, first, kWidth);
        }
      }
      for (int row = whole; row < padded<T>(rows.length); ++row) {
        const auto* values = source + std::min(row, rows.length - 1) * rows.step;
        for (int place = 0; place < depth_; ++place) run(place)[row] = T(values[place]);
      }
    });
  }

  FF_NOINLINE void write(const Operand& operand, Span rows) const {
    const int whole = rows.length / kWidth * kWidth;
    with_storage<T>(operand, [&](auto* data) {
      using Stored = std::remove_pointer_t<decltype(data)>;
      Stored* target = data + rows.offset;
      if constexpr (std::is_same_v<Stored, T>) {
        turn<false>(target, rows.step, 0, whole);
      } else {
        for (int first = 0; first < whole; first += kWidth) {
          turn<false>(widened(), depth_, first, kWidth);
          for_each_stretch(rows.step, first, [&](Index at, const T* wide, int length) {
            convert(wide, target + at, length);
          });
        }
      }
      for (int row = whole; row < rows.length; ++row) {
        Stored* values = target + row * rows.step;
        for (int place = 0; place < depth_; ++place) values[place] = Stored(run(place)[row]);
      }
    });
  }

 private:
  // A vector's worth of rows of a half type, in T.
  T* widened() const { return run(depth_); }

  template <class Body>
  FF_INLINE void for_each_stretch(Index step, int first_row, Body body) const {
    if (step == depth_) return body(first_row * step, widened(), kWidth * depth_);
    for (int row = 0; row < kWidth; ++row) {
      body((first_row + row) * step, widened() + row * depth_, depth_);
    }
  }

  // Moves rows in or out, a vector's worth at a time. Long ones go in squares, which may overlap.
  template <bool kInward, int kCount = 2>
  FF_NOINLINE void turn(T* rows, Index step, int first_row, int count) const {
    if constexpr (kCount < kWidth) {
      if (depth_ != kCount) return turn<kInward, kCount + 1>(rows, step, first_row, count);
    }
    const Index gap = kCount < kWidth ? kWidth : step, pitch = pitch_;
    const int depth = kCount < kWidth ? kCount : depth_;
    T* const runs = run(0) + first_row;
    for (int row = 0; row < count; row += kWidth) {
      for (int next = 0; next < depth; next += kCount) {
        const int place = std::min(next, depth - kCount);
        T *const outside = rows + row * step + place, *const inside = runs + place * pitch + row;
        Deck<T, kCount> deck;
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k) {
          deck.vectors[k] = load(kInward ? outside + k * gap : inside + k * pitch);
        }
        kInward ? deck.to_columns() : deck.to_rows();
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k) {
          store(kInward ? inside + k * pitch : outside + k * gap, deck.vectors[k]);
        }
      }
    }
  }

  int depth_, pitch_;
  std::unique_ptr<Vec<T>[]> memory_;
};

}  // namespace fastfuzzy
