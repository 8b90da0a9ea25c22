// A quantifier over clauses and the rows of a table of labels, and its gradient. No clause's value
// outlives its block. fastfuzzy/_backends/clauses.py says what is given.
#pragma once

#include <numeric>
#include <stdexcept>

#include "cpu/clause_reducers.h"

namespace fastfuzzy {

template <class T, class Fold>
class ClauseKernel {
  using V = Vec<T>;
  using Total = Planes<double>;
  static constexpr int kRows = ClauseTile<T>::kRows;
  static constexpr int kBlock = 16;  // clauses whose terms are held at once
  static constexpr Index kMostChunks = 64, kMostParts = 1 << 18;
  static constexpr Total kNothing{Fold::kStart, 0, 0};

 public:
  ClauseKernel(const Clauses& clauses, const ClauseOperands& operands, Team& team)
      : clauses_(clauses), operands_(operands), team_(team), fold_(clauses) {}

  void reduce() {
    if (!reduce_to_state()) {
      scales_ = plane(0);
      reduce_to_state();
    }
    map_results(static_cast<T*>(operands_.results.data),
                [&](Planes<V> state, Index) { return fold_.result(state); });
  }

  void differentiate() {
    // By each clause's falsity, with the slope of its literals' shift.
    const T gain = T((clauses_.of_truths ? -1 : 1) * (1 - clauses_.literal_eps));
    weights_.resize(results_);
    map_results(weights_.data(), [&](Planes<V> state, Index first) {
      return gain * fold_.weight(state) * load_some(static_cast<T*>(operands_.results.data), first);
    });
    scales_ = plane(0);
    prepare_output(operands_.gradient, clauses_.rows * clauses_.width);
    parallel_ranges(tiles_, work_, team_, [&](Index tile, Index end) {
      for (Worker worker(*this); tile < end; ++tile) worker.differentiate(rows_of(tile));
    });
  }

 private:
  T* plane(int number) const { return static_cast<T*>(operands_.state.data) + number * results_; }

  V load_some(const T* values, Index first) const {
    V found{};
    std::memcpy(&found, values + first, std::min<Index>(kLanes<T>, results_ - first) * sizeof(T));
    return found;
  }

  template <class Function>
  void map_results(T* target, Function function) const {
    for (Index i = 0; i < results_; i += kLanes<T>) {
      const V found =
          function({load_some(plane(0), i), load_some(plane(1), i), load_some(plane(2), i)}, i);
      std::memcpy(target + i, &found, std::min<Index>(kLanes<T>, results_ - i) * sizeof(T));
    }
  }

  Range rows_of(Index tile) const {
    const Index stretch = tile / tiles_per_stretch_, first = stretch * stretch_rows_;
    const Index own = first + tile % tiles_per_stretch_ * kRows;
    return {own, std::min(own + kRows, first + stretch_rows_)};
  }

  // Each result is merged from as many *parts*, which do not depend on the number of threads: a
  // part is a row, a tile, or a clause on a chunk of the tiles. False if scales are needed.
  bool reduce_to_state() {
    const Index chunks = std::clamp<Index>(kMostParts / results_, 1, std::min(kMostChunks, tiles_));
    const Index each = clauses_.keeps_clauses  ? chunks
                       : tiles_keep_to_groups_ ? tiles_per_stretch_
                                               : group_rows_;
    std::vector<Total> parts(results_ * each, kNothing);
    const Index tasks = clauses_.keeps_clauses ? chunks : tiles_;
    parallel_ranges(tasks, work_, team_, [&](Index task, Index end) {
      for (Worker worker(*this); task < end; ++task) {
        if (clauses_.keeps_clauses) {
          const Range tiles{tiles_ * task / chunks, tiles_ * (task + 1) / chunks};
          worker.reduce_each_clause(tiles, &parts[task], chunks);
        } else {
          const Range rows = rows_of(task);
          worker.reduce_clauses(rows, &parts[tiles_keep_to_groups_ ? task : rows.first]);
        }
      }
    });
    bool is_sound = true;
    for (Index result = 0; result < results_; ++result) {
      const Total* own = &parts[result * each];
      Total total = std::accumulate(own + 1, own + each, *own, Fold::template merge<double>);
      if constexpr (Fold::kHasScale) is_sound &= scales_ || fold_.rescale(total);
      plane(0)[result] = T(total.m), plane(1)[result] = T(total.s), plane(2)[result] = T(total.n);
    }
    return is_sound;
  }

  class Worker {
   public:
    explicit Worker(const ClauseKernel& kernel)
        : kernel_(kernel), clauses_(kernel.clauses_), tile_(clauses_) {}

    // Into one part for the tile, or one for each of its rows.
    FF_FLATTEN FF_NOINLINE void reduce_clauses(Range rows, Total* parts) {
      const Fold fold = kernel_.fold_;
      const Known<T>* known = kernel_.scales_ ? &known_ : nullptr;
      alignas(64) double m[kRows], s[kRows]{}, n[kRows]{};
      std::fill_n(m, kRows, Fold::kStart);
      take(rows);
      for (Index first = 0; first < clauses_.segments.count; first += kChain) {
        Planes<Rows<T>> tally = empty_tally();
        for_each_block({first, first + kChain}, [&](Range block) {
          for (int i = 0; i < block.end - block.first; ++i) {
            fold.add(tally, terms_[i], counts_of(i), known);
          }
        });
        const Planes<Rows<T>> stored = tally;
        for (int row = 0; row < kRows; ++row) {
          const auto lane = [row](const Rows<T>& all) {
            return reinterpret_cast<const T*>(&all)[row];
          };
          const Total total = Fold::merge(Total{m[row], s[row], n[row]},
                                          {lane(stored.m), lane(stored.s), lane(stored.n)});
          m[row] = total.m, s[row] = total.s, n[row] = total.n;
        }
      }
      Total whole = kNothing;
      for (int row = 0; row < rows.end - rows.first; ++row) {
        const Total own{m[row], s[row], n[row]};
        kernel_.tiles_keep_to_groups_ ? whole = Fold::merge(whole, own) : parts[row] = own;
      }
      if (kernel_.tiles_keep_to_groups_) *parts = whole;
    }

    // The clauses' parts lie `pitch` apart.
    FF_FLATTEN FF_NOINLINE void reduce_each_clause(Range tiles, Total* parts, Index pitch) {
      const Fold fold = kernel_.fold_;
      const Index clauses = clauses_.segments.count;
      for (Index first = tiles.first; first < tiles.end; first += kChain) {
        by_clause_.assign(clauses, {splat<V>(Fold::kStart), V{}, V{}});
        for (Index tile = first; tile < std::min(tiles.end, first + kChain); ++tile) {
          take(kernel_.rows_of(tile));
          for_each_block({0, clauses}, [&](Range block) {
            for (int i = 0; i < block.end - block.first; ++i) {
              Planes<Rows<T>> tally = empty_tally();
              if (kernel_.scales_) {
                const Known<T> known = known_of_clause(block.first + i);
                fold.add(tally, terms_[i], counts_of(i), &known);
              } else {
                fold.add(tally, terms_[i], counts_of(i), nullptr);
              }
              Planes<V>& total = by_clause_[block.first + i];
              each_vector(
                  [&](int k) { total = Fold::merge(total, {tally.m[k], tally.s[k], tally.n[k]}); });
            }
          });
        }
        for (Index clause = 0; clause < clauses; ++clause) {
          parts[clause * pitch] = Fold::merge(parts[clause * pitch], merged(by_clause_[clause]));
        }
      }
    }

    FF_FLATTEN FF_NOINLINE void differentiate(Range rows) {
      const Fold fold = kernel_.fold_;
      take(rows);
      tile_.clear_gradients();
      for_each_block({0, clauses_.segments.count}, [&](Range block) {
        const auto weigh = [&](auto known_of) {
          for (int i = 0; i < block.end - block.first; ++i) {
            const Rows<T> found = fold.by_terms(terms_[i], known_of(block.first + i));
            each_vector([&](int k) { weights_[i][k] = counts_of(i)[k] != T(0) ? found[k] : V{}; });
          }
        };
        if (clauses_.keeps_clauses) {
          weigh([&](Index clause) { return known_of_clause(clause); });
        } else {
          weigh([known = known_](Index) -> const Known<T>& { return known; });
        }
        tile_.share_out(block, terms_, weights_);
      });
      tile_.write_gradients(kernel_.operands_.gradient, rows);
    }

   private:
    static FF_INLINE Planes<Rows<T>> empty_tally() {
      Planes<Rows<T>> tally{};
      tally.m.fill(splat<V>(Fold::kStart));
      return tally;
    }

    // Halves are merged until one lane is left.
    template <class U>
    static FF_INLINE Total merged(Planes<U> lanes) {
      if constexpr (sizeof(U) == 2 * sizeof(T)) {
        return Fold::merge(Total{lanes.m[0], lanes.s[0], lanes.n[0]},
                           {lanes.m[1], lanes.s[1], lanes.n[1]});
      } else {
        using Half = typename VectorOf<T, sizeof(U) / sizeof(T) / 2>::type;
        const auto [m, s, n] = bit_cast<Planes<std::array<Half, 2>>>(lanes);
        return merged(Fold::merge(Planes<Half>{m[0], s[0], n[0]}, {m[1], s[1], n[1]}));
      }
    }

    FF_NOINLINE void take(Range rows) {
      kernel_.team_.check();
      rows_ = rows;
      tile_.read(kernel_.operands_.table, rows);
      read_counts({0, clauses_.mask_clauses}, counts_[0]);
      if (kernel_.operands_.mask.data) tile_.hide(counts_[0]);
      if (!kernel_.scales_ || clauses_.keeps_clauses) return;
      const Index group = rows.first / kernel_.group_rows_;
      if (kernel_.tiles_keep_to_groups_) {
        known_ = known_of(group, Scale<T>::of(kernel_.scales_[group]));
        return;
      }
      for (Index row = rows.first; row < rows.end; ++row) {
        const Index own = kernel_.group_rows_ == 1 ? row : row / kernel_.group_rows_;
        const int k = (row - rows.first) / kLanes<T>, lane = (row - rows.first) % kLanes<T>;
        known_.m[k][lane] = kernel_.scales_[own];
        known_.weight[k][lane] = kernel_.weights_.empty() ? T(0) : kernel_.weights_[own];
      }
      each_vector([&](int k) { known_.scale[k] = Scale<T, V>::of(known_.m[k]); });
    }

    FF_INLINE Known<T> known_of_clause(Index clause) {
      if (clause_scales_.empty()) list_the_scales();
      return known_of(clause, clause_scales_[clause]);
    }

    FF_NOINLINE void list_the_scales() {
      for (Index clause = 0; clause < kernel_.results_; ++clause) {
        clause_scales_.push_back(Scale<T>::of(kernel_.scales_[clause]));
      }
    }

    FF_INLINE Known<T> known_of(Index result, Scale<T> scale) const {
      Known<T> known;
      known.scale.fill({splat<V>(scale.divisor), splat<V>(scale.boost), splat<V>(scale.inverse)});
      known.m.fill(splat<V>(kernel_.scales_[result]));
      known.weight.fill(splat<V>(kernel_.weights_.empty() ? T(0) : kernel_.weights_[result]));
      return known;
    }

    // 1 for each of the tile's rows on which any of these clauses counts, and else 0.
    FF_NOINLINE void read_counts(Range clauses, Rows<T>& counts) const {
      const int length = static_cast<int>(rows_.end - rows_.first);
      const auto* mask = static_cast<const std::uint8_t*>(kernel_.operands_.mask.data);
      std::uint8_t flags[kRows + kVectorBytes]{};
      for (Index clause = clauses.first; clause < clauses.end; ++clause) {
        if (mask && clauses_.mask_rows > 1) {
          const std::uint8_t* own = mask + clause * clauses_.mask_rows + rows_.first;
          for (int row = 0; row < length; ++row) flags[row] |= own[row];
        } else if (!mask || mask[clause]) {
          std::memset(flags, 1, length);
          break;
        }
      }
      each_vector([&](int k) { counts[k] = kept<T>(flags + k * kLanes<T>, splat<V>(T(1))); });
    }

    FF_INLINE const Rows<T>& counts_of(int i) const { return counts_[is_masked_by_clause_ * i]; }

    // The body finds each block's terms and counts ready.
    template <class Body>
    FF_INLINE void for_each_block(Range clauses, Body body) {
      const Index end = std::min(clauses.end, clauses_.segments.count);
      for (Index first = clauses.first; first < end; first += kBlock) {
        const Range block{first, std::min<Index>(end, first + kBlock)};
        tile_.find_terms(block, terms_);
        for (Index clause = first; clause < block.end && is_masked_by_clause_; ++clause) {
          read_counts({clause, clause + 1}, counts_[clause - first]);
        }
        body(block);
      }
    }

    const ClauseKernel& kernel_;
    const Clauses& clauses_;
    const bool is_masked_by_clause_ = clauses_.mask_clauses > 1;
    ClauseTile<T> tile_;
    Range rows_{};
    Rows<T> terms_[kBlock], weights_[kBlock], counts_[kBlock];
    Known<T> known_{};
    std::vector<Scale<T>> clause_scales_;
    std::vector<Planes<V>> by_clause_;
  };

  const Clauses& clauses_;
  const ClauseOperands& operands_;
  Team& team_;
  const Fold fold_;
  const Index results_ = clauses_.keeps_clauses ? clauses_.segments.count : clauses_.groups;
  const Index work_ = clauses_.rows * (clauses_.segments.tuples + clauses_.width);
  const Index group_rows_ = clauses_.rows / clauses_.groups;
  // Short groups would leave most of their tiles empty.
  const bool tiles_keep_to_groups_ = clauses_.groups == 1 || group_rows_ >= 4 * kRows;
  const Index stretch_rows_ = tiles_keep_to_groups_ ? group_rows_ : clauses_.rows;
  const Index tiles_per_stretch_ = ceil_div(stretch_rows_, kRows);
  const Index tiles_ = clauses_.rows / stretch_rows_ * tiles_per_stretch_;
  const T* scales_ = nullptr;  // each result's m, once that is known
  std::vector<T> weights_;     // by result
};

// The table has two columns or more.
template <class T>
void run_clauses_in(const Clauses& clauses, const ClauseOperands& operands, Team& team) {
  const auto run = [&](auto kernel) {
    operands.gradient.data ? kernel.differentiate() : kernel.reduce();
  };
  switch (clauses.reducer.kind) {
    case Reducer::kPowerMean:
      return run(ClauseKernel<T, PowerOfClauses<T>>(clauses, operands, team));
    case Reducer::kExpOfMean:
      return run(ClauseKernel<T, GeometricOfClauses<T>>(clauses, operands, team));
    case Reducer::kMaximum:
    case Reducer::kMinimum:
      return run(ClauseKernel<T, ExtremeOfClauses<T>>(clauses, operands, team));
    case Reducer::kSum:
    case Reducer::kLogSum:
      throw std::invalid_argument("the kernel for clauses takes a mean or an extreme");
  }
}

}  // namespace fastfuzzy
