// The probability that so many of a row's independent events hold. Each lane has a row.
//
// A row's *tally* is the probability of each count from 0 to the number, and then of any more.
// Every term is positive, so the truth and the falsity both keep their digits.
#pragma once

#include <array>

#include "cpu/count_table.h"
#include "cpu/kernels.h"
#include "cpu/logarithms.h"
#include "cpu/walk.h"

namespace fastfuzzy {

// The tables hold Stored, and the tallies T.
template <class Stored, class T, bool kInLogs>
class Counter {
  using V = Vec<T>;
  // Backward keeps the tally before each block of events, and those within one block.
  static constexpr Index kBlock = 256;
  static constexpr T kNever = kInLogs ? -std::numeric_limits<T>::infinity() : 0;
  static constexpr T kAlways = kInLogs ? 0 : 1;
  using Table = CountTable<Stored, T>;

 public:
  Counter(const Counts& counts, const Grid& grid, const Operands& operands, Team& team)
      : counts_(counts),
        team_(team),
        places_(counts.number + 2),
        events_(grid.count(grid.kept, grid.rank())),
        blocks_(ceil_div(events_, kBlock)),
        truths_(std::min(events_, kBlock)),
        falsities_(truths_.size()),
        tally_(places_) {
    int next = kMask + 1;
    const auto take = [&](bool is_present) {
      return is_present ? Table(grid, operands, next++) : Table();
    };
    if (operands[kMask].data) mask_ = {grid, operands, kMask};
    outputs_ = {take(true), take(!counts.is_gradient() || counts.has_falsities)};
    tables_ = {take(true), take(counts.has_falsities)};
    incoming_ = {take(counts.by_truth), take(counts.by_falsity)};
    if (!counts.is_gradient()) return;
    starts_.resize(blocks_ * places_);
    history_.resize((truths_.size() + 1) * places_);
    pulled_.resize(places_);
  }

  // For a vector's worth of rows.
  FF_FLATTEN void operator()(Index first_row, int rows) {
    if (mask_) mask_.move_to(first_row, rows);
    for (auto* pair : {&outputs_, &tables_, &incoming_}) {
      for (Table& table : *pair) {
        if (table) table.move_to(first_row, rows);
      }
    }
    std::fill(tally_.begin(), tally_.end(), splat<V>(kNever));
    tally_[0] = splat<V>(kAlways);
    if (counts_.is_gradient()) return differentiate();
    for (Index block = 0; block < blocks_; ++block) tally_up(block);
    for (const Side side : {kTruth, kFalsity}) {
      const V result = smaller(total(tally_.data(), side), splat<V>(kAlways));
      outputs_[side].write(0, 1, &result);
    }
  }

 private:
  enum Side { kTruth, kFalsity };

  static FF_INLINE V both(V a, V b) { return kInLogs ? a + b : a * b; }
  static FF_INLINE V either(V a, V b) { return kInLogs ? log_add(a, b) : a + b; }

  Side side_of(int count) const {
    const bool elsewhere = count < counts_.number ? counts_.holds_below : counts_.holds_above;
    return (count == counts_.number ? counts_.holds_at : elsewhere) ? kTruth : kFalsity;
  }

  V total(const V* tally, Side side) const {
    V sum = splat<V>(kNever);
    for (int count = 0; count < places_; ++count) {
      if (side_of(count) == side) sum = either(sum, tally[count]);
    }
    return sum;
  }

  // `after` may be `before`.
  FF_INLINE void advance(const V* before, V truth, V falsity, V* after) const {
    const int more = places_ - 1;
    after[more] = either(before[more], both(before[more - 1], truth));
    for (int count = more - 1; count > 0; --count) {
      after[count] = either(both(before[count], falsity), both(before[count - 1], truth));
    }
    after[0] = both(before[0], falsity);
  }

  void tally_up(Index block) {
    const int length = read(block);
    for (int event = 0; event < length; ++event) {
      advance(tally_.data(), truths_[event], falsities_[event], tally_.data());
    }
  }

  void differentiate() {
    for (Index block = 0; block < blocks_; ++block) {
      std::copy(tally_.begin(), tally_.end(), &starts_[block * places_]);
      if (block + 1 < blocks_) tally_up(block);
    }
    for (Index block = blocks_ - 1; block >= 0; --block) {
      const int length = read(block);
      const auto before = [&](int event) { return &history_[event * places_]; };
      std::copy_n(&starts_[block * places_], places_, before(0));
      for (int event = 0; event < length; ++event) {
        advance(before(event), truths_[event], falsities_[event], before(event + 1));
      }
      if (block + 1 == blocks_) seed(before(length));
      for (int event = length - 1; event >= 0; --event) {
        retreat(before(event), before(event + 1), truths_[event], falsities_[event]);
      }
      write(block, length);
    }
  }

  void seed(const V* tally) {
    for (const Side side : {kTruth, kFalsity}) {
      V gradient{};
      if (incoming_[side]) incoming_[side].read(0, 1, &gradient);
      const V sum = total(tally, side);
      for (int count = 0; count < places_; ++count) {
        if (side_of(count) != side) continue;
        pulled_[count] = kInLogs ? gradient * ratio(tally[count], sum) : gradient;
      }
    }
  }

  // Takes the tally's gradient back over one event, whose values give way to their gradients.
  FF_INLINE void retreat(const V* before, const V* after, V& truth, V& falsity) {
    const int more = places_ - 1;
    V by_truth{}, by_falsity{};
    for (int count = 0; count < more; ++count) {
      V stays = pulled_[count], rises = pulled_[count + 1];
      if constexpr (kInLogs) {
        stays *= ratio(before[count] + falsity, after[count]);
        rises *= ratio(before[count] + truth, after[count + 1]);
        by_falsity += stays, by_truth += rises;
        pulled_[count] = stays + rises;
      } else {
        by_falsity += stays * before[count], by_truth += rises * before[count];
        pulled_[count] = stays * falsity + rises * truth;
      }
    }
    if constexpr (kInLogs) pulled_[more] *= ratio(before[more], after[more]);
    truth = counts_.has_falsities ? by_truth : by_truth - by_falsity;
    falsity = by_falsity;
  }

  // Returns the block's length. An event that the mask leaves out never holds.
  int read(Index block) {
    if (++reads_ % 64 == 0) team_.check();
    const int length = static_cast<int>(std::min(kBlock, events_ - block * kBlock));
    tables_[kTruth].read(block * kBlock, length, truths_.data());
    if (counts_.has_falsities) {
      tables_[kFalsity].read(block * kBlock, length, falsities_.data());
    } else {
      for (int event = 0; event < length; ++event) falsities_[event] = T(1) - truths_[event];
    }
    if (mask_) {
      flags_.resize(length);
      mask_.read(block * kBlock, length, flags_.data());
      set_where_masked(kNever, kAlways);
    }
    return length;
  }

  void write(Index block, int length) {
    set_where_masked(0, 0);
    outputs_[kTruth].write(block * kBlock, length, truths_.data());
    if (counts_.has_falsities) outputs_[kFalsity].write(block * kBlock, length, falsities_.data());
  }

  void set_where_masked(T truth, T falsity) {
    for (std::size_t event = 0; event < flags_.size(); ++event) {
      truths_[event] = flags_[event] != T(0) ? truths_[event] : splat<V>(truth);
      falsities_[event] = flags_[event] != T(0) ? falsities_[event] : splat<V>(falsity);
    }
  }

  const Counts counts_;
  Team& team_;
  const int places_;  // of a tally
  const Index events_, blocks_;
  CountTable<std::uint8_t, T> mask_;
  std::array<Table, 2> outputs_, tables_, incoming_;  // by side
  std::vector<V> truths_, falsities_, tally_, flags_, starts_, history_, pulled_;
  unsigned reads_ = 0;
};

template <class Stored, class T, bool kInLogs>
class CountKernel : public Kernel {
 public:
  CountKernel(const Counts& counts, const Grid& grid) : counts_(counts), grid_(grid) {}

  void run(const Operands& operands, double, Team& team) const override {
    constexpr Index kWidth = kLanes<T>;
    const Index rows = grid_.rows(), work = grid_.elements() * (counts_.number + 2);
    parallel_ranges(ceil_div(rows, kWidth), work, team, [&](Index begin, Index end) {
      Counter<Stored, T, kInLogs> counter(counts_, grid_, operands, team);
      for (Index row = begin * kWidth; row < end * kWidth; row += kWidth) {
        counter(row, static_cast<int>(std::min(kWidth, rows - row)));
      }
    });
  }

 private:
  Counts counts_;
  Grid grid_;
};

template <class Stored>
std::unique_ptr<Kernel> count_kernel(const Program& program, const Grid& grid) {
  constexpr Index kMostInFloat = 32;  // events, each of which rounds the whole tally
  const auto in = [&](auto arithmetic) -> std::unique_ptr<Kernel> {
    using T = decltype(arithmetic);
    const Counts& counts = *program.counts;
    if (counts.in_logs) return std::make_unique<CountKernel<Stored, T, true>>(counts, grid);
    return std::make_unique<CountKernel<Stored, T, false>>(counts, grid);
  };
  return grid.count(grid.kept, grid.rank()) > kMostInFloat ? in(double{}) : in(Stored{});
}

}  // namespace fastfuzzy
