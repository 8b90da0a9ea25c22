// Sizes or strides that lie in place, since binding a tape makes hundreds of them.
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>

#include "launch.h"

namespace fastfuzzy {

class Dims {
 public:
  // A grid's 16 axes, and one for the rows that a move lists.
  static constexpr std::size_t kCapacity = 17;

  explicit Dims(std::size_t count = 0, Index value = 0) : count_(checked(count)) {
    std::fill(begin(), end(), value);
  }
  Dims(const Index* first, const Index* last) : count_(checked(last - first)) {
    std::copy(first, last, begin());
  }

  std::size_t size() const { return count_; }
  Index* begin() { return numbers_.data(); }
  Index* end() { return begin() + count_; }
  const Index* begin() const { return numbers_.data(); }
  const Index* end() const { return begin() + count_; }
  Index& operator[](std::size_t place) { return numbers_[checked_place(place)]; }
  Index operator[](std::size_t place) const { return numbers_[checked_place(place)]; }

  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const Dims& other) const { return !(*this == other); }

  Dims after(Index first) const {
    Dims longer(count_ + 1, first);
    std::copy(begin(), end(), longer.begin() + 1);
    return longer;
  }

 private:
  static std::size_t checked(std::size_t count) {
    if (count > kCapacity) throw std::length_error("a tape's value has too many dimensions");
    return count;
  }
  std::size_t checked_place(std::size_t place) const {
    if (place >= count_) throw std::out_of_range("a tape's value lacks this dimension");
    return place;
  }

  std::size_t count_;
  std::array<Index, kCapacity> numbers_;
};

}  // namespace fastfuzzy
