// The probability that so many of a row's independent events hold. Each lane has a row.
//
// A row's *tally* is the probability of each count from 0 to the number, and then of any more.
// Every term is positive, so the truth and the falsity both keep their digits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/logarithms.h"
#include "cpu/walk.h"

namespace fastfuzzy {

template <class T, bool kInLogs>
class Counter {
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;
  // Backward keeps the tally before each block of events, and those within one block.
  static constexpr Index kBlock = 256;
  static constexpr T kNever = kInLogs ? -std::numeric_limits<T>::infinity() : 0;
  static constexpr T kAlways = kInLogs ? 0 : 1;

 public:
  Counter(const Counts& counts, const CountOperands& operands, Team& team)
      : counts_(counts),
        operands_(operands),
        team_(team),
        places_(counts.number + 2),
        blocks_(ceil_div(counts.events, kBlock)),
        truths_(std::min(counts.events, kBlock)),
        falsities_(truths_.size()),
        tally_(places_) {
    if (!operands.by_truths.data) return;
    starts_.resize(blocks_ * places_);
    history_.resize((truths_.size() + 1) * places_);
    pulled_.resize(places_);
  }

  // For a vector's worth of rows. Lanes past the last row repeat it.
  FF_FLATTEN void operator()(Index first_row) {
    find_rows(first_row);
    std::fill(tally_.begin(), tally_.end(), splat<V>(kNever));
    tally_[0] = splat<V>(kAlways);
    if (operands_.by_truths.data) return differentiate(first_row);
    for (Index block = 0; block < blocks_; ++block) tally_up(block);
    T* results = static_cast<T*>(operands_.results.data) + first_row;
    for (const bool side : {true, false}) {
      const V result = smaller(total(tally_.data(), side), splat<V>(kAlways));
      std::memcpy(results + !side * counts_.rows(), &result, live_ * sizeof(T));
    }
  }

 private:
  static FF_INLINE V both(V a, V b) { return kInLogs ? a + b : a * b; }
  static FF_INLINE V either(V a, V b) { return kInLogs ? log_add(a, b) : a + b; }

  bool holds_at(int count) const {
    if (count == counts_.number) return counts_.holds_at;
    return count < counts_.number ? counts_.holds_below : counts_.holds_above;
  }

  V total(const V* tally, bool side) const {
    V sum = splat<V>(kNever);
    for (int count = 0; count < places_; ++count) {
      if (holds_at(count) == side) sum = either(sum, tally[count]);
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

  void differentiate(Index first_row) {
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
      if (block + 1 == blocks_) seed(before(length), first_row);
      for (int event = length - 1; event >= 0; --event) {
        retreat(before(event), before(event + 1), truths_[event], falsities_[event]);
      }
      write(block, length);
    }
  }

  void seed(const V* tally, Index first_row) {
    const T* incoming = static_cast<const T*>(operands_.results.data) + first_row;
    for (const bool side : {true, false}) {
      V gradient{};
      std::memcpy(&gradient, incoming + !side * counts_.rows(), live_ * sizeof(T));
      const V sum = total(tally, side);
      for (int count = 0; count < places_; ++count) {
        if (holds_at(count) != side) continue;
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
    truth = operands_.falsities.data ? by_truth : by_truth - by_falsity;
    falsity = by_falsity;
  }

  void find_rows(Index first_row) {
    live_ = static_cast<int>(std::min<Index>(kWidth, counts_.rows() - first_row));
    Index outer = first_row / counts_.inner, inner = first_row % counts_.inner;
    are_adjacent_ = inner + kWidth <= counts_.inner;
    for (int lane = 0; lane < kWidth; ++lane) {
      offsets_[lane] = outer * counts_.events * counts_.inner + inner;
      if (lane + 1 < live_ && ++inner == counts_.inner) ++outer, inner = 0;
    }
  }

  // Returns the block's length. An event that the mask leaves out never holds.
  int read(Index block) {
    if (++reads_ % 64 == 0) team_.check();
    const int length = static_cast<int>(std::min(kBlock, counts_.events - block * kBlock));
    gather(operands_.truths, block, length, truths_.data());
    if (operands_.falsities.data) {
      gather(operands_.falsities, block, length, falsities_.data());
    } else {
      for (int event = 0; event < length; ++event) falsities_[event] = T(1) - truths_[event];
    }
    set_where_masked(block, length, kNever, kAlways);
    return length;
  }

  void write(Index block, int length) {
    set_where_masked(block, length, 0, 0);
    scatter(truths_.data(), block, length, operands_.by_truths);
    if (operands_.falsities.data) scatter(falsities_.data(), block, length, operands_.by_falsities);
  }

  void set_where_masked(Index block, int length, T truth, T falsity) {
    if (!operands_.mask.data) return;
    const std::uint8_t* flags = start_of<std::uint8_t>(operands_.mask, block);
    for (int event = 0; event < length; ++event, flags += counts_.inner) {
      std::uint8_t own[kWidth];
      for (int lane = 0; lane < kWidth; ++lane) own[lane] = flags[offsets_[lane]];
      const auto counts = kept<T>(own, splat<V>(T(1))) != T(0);
      truths_[event] = counts ? truths_[event] : splat<V>(truth);
      falsities_[event] = counts ? falsities_[event] : splat<V>(falsity);
    }
  }

  template <class Stored>
  Stored* start_of(const Operand& table, Index block) const {
    return static_cast<Stored*>(table.data) + block * kBlock * counts_.inner;
  }

  void gather(const Operand& table, Index block, int length, V* target) const {
    const T* values = start_of<T>(table, block);
    for (int event = 0; event < length; ++event, values += counts_.inner) {
      V vector{};
      if (are_adjacent_) {
        vector = load(values + offsets_[0]);
      } else {
#pragma GCC unroll 16
        for (int lane = 0; lane < kWidth; ++lane) vector[lane] = values[offsets_[lane]];
      }
      target[event] = vector;
    }
  }

  void scatter(const V* source, Index block, int length, const Operand& table) const {
    T* values = start_of<T>(table, block);
    for (int event = 0; event < length; ++event, values += counts_.inner) {
      if (are_adjacent_) {
        store(values + offsets_[0], source[event]);
      } else {
        for (int lane = 0; lane < live_; ++lane) values[offsets_[lane]] = source[event][lane];
      }
    }
  }

  const Counts counts_;
  const CountOperands operands_;
  Team& team_;
  const int places_;  // of a tally
  const Index blocks_;
  std::vector<V> truths_, falsities_, tally_, starts_, history_, pulled_;
  Index offsets_[kWidth];  // of each lane's first event
  int live_ = 0;
  bool are_adjacent_ = false;
  unsigned reads_ = 0;
};

template <class T, bool kInLogs>
void run_counts_in(const Counts& counts, const CountOperands& operands, Team& team) {
  const Index vectors = ceil_div(counts.rows(), kLanes<T>);
  const Index work = counts.rows() * counts.events * (counts.number + 2);
  parallel_ranges(vectors, work, team, [&](Index begin, Index end) {
    Counter<T, kInLogs> counter(counts, operands, team);
    for (Index vector = begin; vector < end; ++vector) counter(vector * kLanes<T>);
  });
}

}  // namespace fastfuzzy
