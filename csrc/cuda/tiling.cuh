// The launch arithmetic: which packs of a grid each thread takes.
//
// Packs lie along the axis that is fastest in memory. If that is a kept axis they go *across* rows,
// and a thread follows a pack's worth of rows at once. Either way the kept axes number *groups* and
// the others the *depth* of a group. A block takes some groups, `lanes` threads share each, and a
// deep group is cut into `splits` for separate blocks.
#pragma once

#include <algorithm>

#include "cuda/device.cuh"
#include "fuzzy_math.h"

namespace fastfuzzy::cuda {

constexpr int kMaxAxes = 16;
constexpr int kMaxOperands = 5;
constexpr int kWarp = 32;

// Where a pack starts in each operand, and how many of its elements exist.
struct Position {
  Index offset[kMaxOperands];
  int count;
};

struct Tiling {
  int rank, kept, pack_axis, pack;
  Index pack_axis_size;
  Index sizes[kMaxAxes + 1];  // with the pack axis counted in packs
  Index strides[kMaxAxes + 1][kMaxOperands];
  Index steps[kMaxOperands];  // from one element of a pack to the next
  bool across;
  Index groups = 1, depth = 1, splits, depth_per_split;
  int lanes;

  // `unroll` is the number of packs that a thread has in flight.
  Tiling(const Grid& grid, int pack_length, int unroll)
      : rank(grid.rank()),
        kept(grid.kept),
        pack_axis(grid.fastest_first[0]),
        pack(pack_length),
        pack_axis_size(grid.sizes[pack_axis]),
        sizes{},
        strides{},
        steps{},
        across(pack_axis < kept) {
    if (rank > kMaxAxes + 1) throw std::runtime_error("fastfuzzy: too many axes for a CUDA kernel");
    for (int axis = 0; axis < rank; ++axis) {
      const int unit = axis == pack_axis ? pack : 1;
      sizes[axis] = ceil_div(grid.sizes[axis], unit);
      (axis < kept ? groups : depth) *= sizes[axis];
      for (std::size_t operand = 0; operand < grid.strides.size(); ++operand) {
        strides[axis][operand] = grid.strides[operand][axis] * unit;
        steps[operand] = grid.strides[operand][pack_axis];
      }
    }

    // Across rows, up to a warp of neighbouring threads read neighbouring packs of one line.
    const int most_lanes = across ? kThreads / power_of_two(groups, kWarp) : kThreads;
    lanes = power_of_two(ceil_div(depth, unroll), most_lanes);

    // Several waves on the largest GPUs. It is not read from the device, so neither are the
    // results.
    constexpr Index kWantedBlocks = 8192, kMinTurnsPerSplit = 8;
    const Index turn = Index{lanes} * unroll, turns = ceil_div(depth, turn);
    const Index wanted_splits = ceil_div(kWantedBlocks, group_tiles());
    depth_per_split = turn * std::max(kMinTurnsPerSplit, ceil_div(turns, wanted_splits));
    splits = ceil_div(depth, depth_per_split);
  }

  // The smallest one that is at least `count`, up to `most`.
  static int power_of_two(Index count, int most) {
    int power = 1;
    while (power < count && power < most) power *= 2;
    return power;
  }

  constexpr Index group_tiles() const { return ceil_div(groups, kThreads / lanes); }
  Index blocks() const { return group_tiles() * splits; }

  // The start of a group. One past the last has no elements.
  FF_INLINE Position group_start(Index group) const {
    Position start{{}, group < groups ? pack : 0};
    if (start.count) advance(start, 0, kept, group);
    return start;
  }

  // The pack at `index` of a group's depth. One from `end` on has no elements.
  FF_INLINE Position within(Position position, Index index, Index end) const {
    if (index < end) {
      advance(position, kept, rank, index);
    } else {
      position.count = 0;
    }
    return position;
  }

  // The offsets of one of a group's rows.
  FF_INLINE Position row(Position start, int number) const {
#pragma unroll
    for (int operand = 0; operand < kMaxOperands; ++operand) {
      start.offset[operand] += number * steps[operand];
    }
    return start;
  }

 private:
  // The usual layouts have one axis a side, and so divide nothing.
  FF_INLINE void advance(Position& position, int first_axis, int end_axis, Index index) const {
#pragma unroll 1
    for (int axis = end_axis - 1; axis > first_axis; --axis) {
      const Index rest = index / sizes[axis];
      move(position, axis, index - rest * sizes[axis]);
      index = rest;
    }
    move(position, first_axis, index);
  }

  FF_INLINE void move(Position& position, int axis, Index digit) const {
#pragma unroll
    for (int operand = 0; operand < kMaxOperands; ++operand) {
      position.offset[operand] += digit * strides[axis][operand];
    }
    if (axis == pack_axis && digit == sizes[axis] - 1 && position.count) {
      position.count = static_cast<int>(pack_axis_size - digit * pack);
    }
  }
};

// One thread's share: the packs at first, first + lanes, ... below end, in one group.
struct Share {
  Index group, split, first, end;
  int lane, lane_stride;  // lane_stride: how far apart in the block a group's threads are

  FF_INLINE explicit Share(const Tiling& tiling) {
    const int thread = threadIdx.x, width = kThreads / tiling.lanes;
    // Neighbouring blocks get neighbouring memory.
    const auto inner = static_cast<unsigned>(tiling.across ? tiling.group_tiles() : tiling.splits);
    const unsigned fast = blockIdx.x % inner, slow = blockIdx.x / inner;
    split = tiling.across ? slow : fast;
    lane_stride = tiling.across ? width : 1;
    lane = thread / lane_stride % tiling.lanes;
    group = tiling.across ? Index{fast} * width + thread % width
                          : Index{slow} * width + thread / tiling.lanes;
    first = split * tiling.depth_per_split + lane;
    end = (split + 1) * tiling.depth_per_split;
    end = group >= tiling.groups ? 0 : end < tiling.depth ? end : tiling.depth;
  }
};

}  // namespace fastfuzzy::cuda
