// Copies and sums between small strided tensors, on one thread.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "launch.h"

namespace fastfuzzy {

// The grid's operands are the target and the source, and its last axis is the fastest.
template <class To, class From, bool kAdds>
void move_along(const Grid& grid, int axis, char* target, const char* source) {
  const Index size = grid.sizes[axis], to_step = grid.strides[0][axis],
              from_step = grid.strides[1][axis];
  To* __restrict to = reinterpret_cast<To*>(target);
  const From* __restrict from = reinterpret_cast<const From*>(source);
  const auto put = [](To& place, From value) { place = kAdds ? To(place + value) : To(value); };
  if (axis + 1 < grid.rank()) {
    for (Index i = 0; i < size; ++i) {
      move_along<To, From, kAdds>(grid, axis + 1, reinterpret_cast<char*>(to + i * to_step),
                                  reinterpret_cast<const char*>(from + i * from_step));
    }
  } else if (to_step == 1 && from_step == 1) {
    for (Index i = 0; i < size; ++i) put(to[i], from[i]);
  } else {
    for (Index i = 0; i < size; ++i) put(to[i * to_step], from[i * from_step]);
  }
}

using Mover = void (*)(const Grid&, int, char*, const char*);

template <class Visitor>
Mover with_type_of(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    case DType::kInt64:
      return visit(std::int64_t{});
    case DType::kInt32:
      return visit(std::int32_t{});
    case DType::kBool:
      return visit(bool{});
    default:
      throw std::invalid_argument("a tape cannot move this dtype");
  }
}

inline Mover mover_for(DType target, DType source, bool adds) {
  return with_type_of(target, [&](auto to) {
    using To = decltype(to);
    if (adds && source != target) throw std::invalid_argument("a sum needs one dtype");
    if (adds) return Mover{move_along<To, To, true>};
    return with_type_of(source, [](auto from) { return move_along<To, decltype(from), false>; });
  });
}

}  // namespace fastfuzzy
