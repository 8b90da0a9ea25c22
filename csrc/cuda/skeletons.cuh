// The two kernels that every operator runs in: a map and a reduction.
//
// An Op has kPack elements to a pack and kUnroll packs in flight, and loads them with
// `Inputs load(tiling, position)`. kRows is how many rows a pack spans: kPack across rows, else 1.
// A map's Op adds
//   Row prepare(row)                                 what a row's elements share
//   void apply(tiling, positions, inputs, rows)      computes and stores kUnroll packs
// and a reduction's Op adds
//   void add(totals, inputs)                         folds kUnroll packs into kRows totals
//   Total merge(a, b)
//   void finish(row, total)
#pragma once

#include "cuda/pack.cuh"
#include "cuda/tiling.cuh"

namespace fastfuzzy::cuda {

// Without this bound ptxas aims for more blocks, and spills a few registers to get them.
constexpr int kBlocksPerSm = 2;

// Calls use(positions, inputs) for each turn. All of a turn's loads are issued before any is used.
template <class Op, class Use>
FF_INLINE void for_each_turn(const Op& op, const Tiling& tiling, const Share& share,
                             const Position& start, Use use) {
  for (Index index = share.first; index < share.end; index += tiling.lanes * Op::kUnroll) {
    Position positions[Op::kUnroll];
    typename Op::Inputs inputs[Op::kUnroll];
#pragma unroll
    for (int u = 0; u < Op::kUnroll; ++u) {
      positions[u] = tiling.within(start, index + u * tiling.lanes, share.end);
      inputs[u] = op.load(tiling, positions[u]);
    }
    use(positions, inputs);
  }
}

template <class Op, int kRows>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    map_kernel(const __grid_constant__ Op op, const __grid_constant__ Tiling tiling) {
  const Share share(tiling);
  if (share.first >= share.end) return;
  const Position start = tiling.group_start(share.group);
  typename Op::Row rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = op.prepare(tiling.row(start, r < start.count ? r : 0));
  for_each_turn(op, tiling, share, start, [&](const auto& positions, const auto& inputs) {
    op.apply(tiling, positions, inputs, rows);
  });
}

template <class Total>
FF_INLINE Total shuffle_down(Total total, int distance) {
  int words[sizeof(Total) / sizeof(int)];
  memcpy(words, &total, sizeof total);
#pragma unroll
  for (int& word : words) word = __shfl_down_sync(0xffffffff, word, distance);
  memcpy(&total, words, sizeof total);
  return total;
}

// Merges the totals of `lanes` threads into the first one's, always in the same order: through
// shared memory between warps, then by shuffles within one. The whole block must call it.
template <class Op, class Total>
FF_INLINE Total merge_lanes(const Op& op, Total total, int lane, int lanes, int lane_stride) {
  __shared__ Total exchange[kThreads];
#pragma unroll 1
  for (int half = lanes / 2; half; half /= 2) {
    const int distance = half * lane_stride;
    Total other = total;
    if (distance < kWarp) {
      other = shuffle_down(total, distance);
    } else {
      exchange[threadIdx.x] = total;
      __syncthreads();
      if (lane < half) other = exchange[threadIdx.x + distance];
      __syncthreads();
    }
    if (lane < half) total = op.merge(total, other);
  }
  return total;
}

// With more than one split, totals go to partials[group][row of the group][split].
template <class Op, int kRows>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    reduce_kernel(const __grid_constant__ Op op, const __grid_constant__ Tiling tiling,
                  typename Op::Total* partials) {
  const Share share(tiling);
  const Position start = tiling.group_start(share.group);
  typename Op::Total totals[kRows] = {};
  for_each_turn(op, tiling, share, start,
                [&](const auto&, const auto& inputs) { op.add(totals, inputs); });
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto total = merge_lanes(op, totals[r], share.lane, tiling.lanes, share.lane_stride);
    if (share.lane != 0 || r >= start.count) continue;
    if (tiling.splits == 1) {
      op.finish(tiling.row(start, r), total);
    } else {
      partials[(share.group * kRows + r) * tiling.splits + share.split] = total;
    }
  }
}

// The second stage of a split reduction: `lanes` threads merge the splits of each row.
template <class Op>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    merge_kernel(const __grid_constant__ Op op, const __grid_constant__ Tiling tiling,
                 const typename Op::Total* partials, int lanes) {
  const int lane = threadIdx.x % lanes, rows_per_group = tiling.across ? Op::kPack : 1;
  const Index row = (Index{blockIdx.x} * kThreads + threadIdx.x) / lanes;
  const Position start = tiling.group_start(row / rows_per_group);
  const int row_of_group = static_cast<int>(row % rows_per_group);
  const bool exists = row_of_group < start.count;
  typename Op::Total total{};
#pragma unroll 4
  for (Index split = lane; split < (exists ? tiling.splits : 0); split += lanes) {
    total = op.merge(total, partials[row * tiling.splits + split]);
  }
  total = merge_lanes(op, total, lane, lanes, 1);
  if (exists && lane == 0) op.finish(tiling.row(start, row_of_group), total);
}

template <class Op>
void map(const Op& op, const Grid& grid, const Queue& queue) {
  const Tiling tiling(grid, Op::kPack, Op::kUnroll);
  constexpr int kRowsAcross = std::is_empty_v<typename Op::Row> ? 1 : Op::kPack;
  const auto kernel = tiling.across ? map_kernel<Op, kRowsAcross> : map_kernel<Op, 1>;
  launch(kernel, tiling.blocks(), queue, op, tiling);
}

template <class Op>
void reduce(const Op& op, const Grid& grid, const Queue& queue) {
  using Total = typename Op::Total;
  const Tiling tiling(grid, Op::kPack, Op::kUnroll);
  const Index rows = tiling.groups * (tiling.across ? Op::kPack : 1);
  Total* partials = nullptr;
  if (tiling.splits > 1) {
    partials = reinterpret_cast<Total*>(queue.allocate(rows * tiling.splits * sizeof(Total)));
  }
  const auto kernel = tiling.across ? reduce_kernel<Op, Op::kPack> : reduce_kernel<Op, 1>;
  launch(kernel, tiling.blocks(), queue, op, tiling, partials);
  if (partials) {
    const int lanes = Tiling::power_of_two(ceil_div(tiling.splits, 4), kThreads);
    launch(merge_kernel<Op>, ceil_div(rows * lanes, kThreads), queue, op, tiling, partials, lanes);
  }
}

}  // namespace fastfuzzy::cuda
