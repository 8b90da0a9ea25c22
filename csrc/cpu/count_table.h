// An operand of a tally, of any layout, as a vector of rows for each event.
#pragma once

#include "cpu/simd.h"

namespace fastfuzzy {

// Steps through some of a grid's axes, and keeps one operand's offset.
class OffsetWalk {
 public:
  OffsetWalk() = default;
  OffsetWalk(const Grid& grid, int operand, int first_axis, int end_axis) {
    for (int axis = end_axis - 1; axis >= first_axis; --axis) {
      wheels_.push_back({grid.sizes[axis], grid.strides[operand][axis], 0});
    }
  }

  // Writes the offsets of so many points, from this one on.
  FF_INLINE void fill(Index first, int count, Index* offsets) {
    if (first != position_) jump(first);
    position_ += count;
    Wheel& fastest = wheels_.front();
    for (int done = 0; done < count;) {
      const int stretch =
          static_cast<int>(std::min<Index>(count - done, fastest.size - fastest.at));
      const Index start = offset_, stride = fastest.stride;
      for (int i = 0; i < stretch; ++i) offsets[done + i] = start + i * stride;
      done += stretch, fastest.at += stretch, offset_ += stretch * stride;
      for (Wheel* wheel = &fastest; wheel->at == wheel->size && wheel != &wheels_.back(); ++wheel) {
        offset_ += wheel[1].stride - wheel->size * wheel->stride;
        wheel->at = 0, ++wheel[1].at;
      }
    }
  }

 private:
  struct Wheel {
    Index size, stride, at;
  };

  void jump(Index index) {
    position_ = index, offset_ = 0;
    for (Wheel& wheel : wheels_) {
      wheel.at = index % wheel.size, index /= wheel.size;
      offset_ += wheel.at * wheel.stride;
    }
  }

  std::vector<Wheel> wheels_;  // the fastest first
  Index position_ = 0, offset_ = 0;
};

template <class Stored, class T>
class CountTable {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  CountTable() = default;
  CountTable(const Grid& grid, const Operands& operands, int operand)
      : data_(static_cast<Stored*>(operands[operand].data)),
        rows_(grid, operand, 0, grid.kept),
        events_(grid, operand, grid.kept, grid.rank()) {}

  explicit operator bool() const { return data_ != nullptr; }

  // Lanes past the last row repeat it, and so write what it does.
  FF_INLINE void move_to(Index first_row, int rows) {
    rows_.fill(first_row, rows, lanes_);
    std::fill(lanes_ + rows, lanes_ + kWidth, lanes_[rows - 1]);
    Index gaps = 0;
    for (int lane = 0; lane < kWidth; ++lane) gaps |= lanes_[lane] - lanes_[0] - lane;
    is_one_vector_ = std::is_same_v<Stored, T> && !gaps;
  }

  FF_INLINE void read(Index first_event, int count, V* target) {
    const Index* offsets = offsets_from(first_event, count);
    for (int event = 0; event < count; ++event) {
      const Stored* values = data_ + offsets[event];
      V vector{};
      if (is_one_vector_) {
        std::memcpy(&vector, values + lanes_[0], sizeof vector);
      } else {
#pragma GCC unroll 16
        for (int lane = 0; lane < kWidth; ++lane) vector[lane] = T(values[lanes_[lane]]);
      }
      target[event] = vector;
    }
  }

  FF_INLINE void write(Index first_event, int count, const V* source) {
    const Index* offsets = offsets_from(first_event, count);
    for (int event = 0; event < count; ++event) {
      Stored* values = data_ + offsets[event];
      if (is_one_vector_) {
        std::memcpy(values + lanes_[0], source + event, sizeof(V));
      } else {
        const T* lanes = reinterpret_cast<const T*>(source + event);
#pragma GCC unroll 16
        for (int lane = 0; lane < kWidth; ++lane) values[lanes_[lane]] = Stored(lanes[lane]);
      }
    }
  }

 private:
  // Short rows ask for the same events again and again.
  FF_INLINE const Index* offsets_from(Index first, int count) {
    if (first != first_event_) {
      offsets_.resize(count);
      events_.fill(first_event_ = first, count, offsets_.data());
    }
    return offsets_.data();
  }

  Stored* data_ = nullptr;
  OffsetWalk rows_, events_;
  Index lanes_[kWidth] = {};  // the offset of each lane's row
  bool is_one_vector_ = false;
  std::vector<Index> offsets_;  // of the events from the first
  Index first_event_ = -1;
};

}  // namespace fastfuzzy
