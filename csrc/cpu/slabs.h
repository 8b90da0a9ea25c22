// A *slab* is one panel of a table, held in the cache: for each place along the table's sparse
// axis, a line of kWidth values along the dense one. It moves from and to any layout and dtype.
#pragma once

#include "cpu/tiles.h"

namespace fastfuzzy {

// Where a panel of a table lies, in elements.
struct Patch {
  Index origin, place_step, lane_step;
  int places, lanes;
};

// The memory of the next panel. Prefetching it in shares overlaps with the work on this one.
class Upcoming {
 public:
  static Upcoming after(const Operand& table, Patch patch, Index shares) {
    const bool is_by_lane = patch.place_step == 1 && patch.lane_step != 1;
    const Index size = size_of(table.dtype), rows = is_by_lane ? patch.lanes : patch.places;
    Upcoming next;
    next.row_ = address_of(table, patch.origin + patch.lanes * patch.lane_step);
    next.row_step_ = size * (is_by_lane ? patch.lane_step : patch.place_step);
    next.row_bytes_ = size * (is_by_lane ? patch.places : patch.lanes);
    next.rows_left_ = is_by_lane || patch.lane_step == 1 ? rows : 0;
    next.share_ = std::min(kMostLines, ceil_div(rows * ceil_div(next.row_bytes_, kLine), shares));
    return next;
  }

  FF_INLINE void prefetch_a_share() {
    for (Index line = 0; line < share_ && rows_left_; ++line) {
      prefetch(row_ + done_);
      if ((done_ += kLine) >= row_bytes_) done_ = 0, row_ += row_step_, --rows_left_;
    }
  }

 private:
  static constexpr Index kLine = 64, kMostLines = 64;

  std::uintptr_t row_;
  Index row_step_, row_bytes_, rows_left_, share_, done_ = 0;
};

template <class T, int kWidth>
class Slab {
  static constexpr int kSide = kLanes<T>;                 // so many places are turned at once
  static constexpr int kDepth = std::min(kWidth, kSide);  // with so many of their lanes
  static constexpr int kAhead = 6;                        // places to prefetch

 public:
  explicit Slab(int places)
      : size_(padded<T>(places * kWidth)), memory_(new Vec<T>[size_ / kLanes<T>]) {}

  T* line(Index place) const { return reinterpret_cast<T*>(memory_.get()) + place * kWidth; }

  void fill(T value) const { std::fill_n(line(0), size_, value); }

  // Spare lanes repeat the last one.
  FF_FLATTEN FF_NOINLINE void read(const Operand& table, Patch patch) const {
    if (table.dtype == DType::kBool) {
      return read_singly(static_cast<const std::uint8_t*>(table.data) + patch.origin, patch);
    }
    with_storage<T>(table, [&](const auto* data) {
      const auto* source = data + patch.origin;
      if (patch.lane_step == 1 && patch.lanes == kWidth) {
        for_each_line(source, patch, [](auto* outside, T* inside) { move(outside, inside); });
      } else if (patch.place_step == 1 && patch.places >= kSide) {
        for_each_block(patch, [&](int place, int lane) {
          Deck<T, kDepth> deck;
#pragma GCC unroll 16
          for (int k = 0; k < kDepth; ++k) {
            const auto* row = source + std::min(lane + k, patch.lanes - 1) * patch.lane_step;
            deck.vectors[k] = load_as<T>(row + place);
          }
          deck.to_rows();
#pragma GCC unroll 16
          for (int k = 0; k < kDepth; ++k) store(in_block(place, lane, k), deck.vectors[k]);
        });
      } else {
        read_singly(source, patch);
      }
    });
  }

  FF_FLATTEN FF_NOINLINE void write(const Operand& table, Patch patch) const {
    with_storage<T>(table, [&](auto* data) {
      auto* target = data + patch.origin;
      if (patch.lane_step == 1 && patch.lanes == kWidth) {
        for_each_line(target, patch, [](auto* outside, const T* inside) { move(inside, outside); });
      } else if (patch.place_step == 1 && patch.places >= kSide) {
        for_each_block(patch, [&](int place, int lane) {
          Deck<T, kDepth> deck;
#pragma GCC unroll 16
          for (int k = 0; k < kDepth; ++k) deck.vectors[k] = load(in_block(place, lane, k));
          deck.to_columns();
#pragma GCC unroll 16
          for (int k = 0; k < kDepth; ++k) {
            if (lane + k >= patch.lanes) break;
            store_as(target + (lane + k) * patch.lane_step + place, deck.vectors[k]);
          }
        });
      } else {
        using Stored = std::remove_pointer_t<decltype(data)>;
        for_each_value(patch, patch.lanes, [&](int place, int lane) {
          target[place * patch.place_step + lane * patch.lane_step] = Stored(line(place)[lane]);
        });
      }
    });
  }

 private:
  template <class From, class To>
  static FF_INLINE void move(const From* source, To* target) {
    if constexpr (std::is_same_v<From, To>) {
      std::memcpy(target, source, kWidth * sizeof(T));
    } else {
      convert(source, target, kWidth);
    }
  }

  template <class Stored, class Move>
  FF_INLINE void for_each_line(Stored* first, Patch patch, Move move_line) const {
    for (int place = 0; place < patch.places; ++place, first += patch.place_step) {
      const auto address = reinterpret_cast<std::uintptr_t>(first);
      prefetch_all(address + kAhead * patch.place_step * sizeof(Stored), kWidth * sizeof(Stored));
      move_line(first, line(place));
    }
  }

  // The last block along the places may overlap the one before it.
  template <class Body>
  static FF_INLINE void for_each_block(Patch patch, Body body) {
    for (int lane = 0; lane < kWidth; lane += kDepth) {
      for (int place = 0; place < patch.places; place += kSide) {
        body(std::min(place, patch.places - kSide), lane);
      }
    }
  }

  // Lines that are shorter than a vector follow each other in it.
  FF_INLINE T* in_block(int place, int lane, int vector) const {
    return line(place) + lane + vector * std::max(kWidth, kSide);
  }

  template <class Body>
  static FF_INLINE void for_each_value(Patch patch, int lanes, Body body) {
    for (int place = 0; place < patch.places; ++place) {
      for (int lane = 0; lane < lanes; ++lane) body(place, lane);
    }
  }

  template <class Stored>
  FF_INLINE void read_singly(const Stored* source, Patch patch) const {
    for_each_value(patch, kWidth, [&](int place, int lane) {
      const Index along = std::min(lane, patch.lanes - 1) * patch.lane_step;
      line(place)[lane] = T(source[place * patch.place_step + along]);
    });
  }

  int size_;
  std::unique_ptr<Vec<T>[]> memory_;
};

}  // namespace fastfuzzy
