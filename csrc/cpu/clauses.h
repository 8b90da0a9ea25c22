// The sum of lo(falsity)^p over every clause and every row of a table of labels, and its gradient.
// A tile of rows is turned so that each label is a few vectors, and all the clauses run on that.
#pragma once

#include <numeric>
#include <optional>

#include "cpu/kernels.h"
#include "cpu/tiles.h"
#include "cpu/truth_functions.h"

namespace fastfuzzy {

template <class T, Clauses::Logic kLogic>
class ClauseTile {
  using V = Vec<T>;
  static constexpr int kVectors = 4;
  using Rows = std::array<V, kVectors>;

 public:
  static constexpr int kRows = kVectors * kLanes<T>;

  ClauseTile(const Clauses& clauses, int labels)
      : clauses_(clauses), labels_(labels), truths_(labels, kRows) {}

  FF_FLATTEN double sum(const Operand& table, Span rows) {
    read(table, rows);
    const Exponent<T> p(clauses_.p);
    double totals[kRows]{};
    for (Index first = 0; first < clauses_.segments.count; first += kChain) {
      Rows sums{};
      for (Index clause = first; clause < std::min(first + kChain, clauses_.segments.count);
           ++clause) {
        const Rows powers = raised(folded<false>(clause), p);
        each([&](int k) { sums[k] += powers[k]; });
      }
      for (int row = 0; row < kRows; ++row) totals[row] += sums[row / kLanes<T>][row % kLanes<T>];
    }
    return std::accumulate(totals, totals + rows.length, 0.0);
  }

  // Of the sum times the weight over p.
  FF_FLATTEN void differentiate(const Operand& table, const Operand& gradient, Span rows) {
    read(table, rows);
    if (!gradients_) gradients_.emplace(labels_, kRows);
    for (int label = 0; label < labels_; ++label) std::fill_n(gradients_->run(label), kRows, T(0));
    const Exponent<T> p_less_one(clauses_.p - 1);
    const T gain = T(clauses_.weight * (1 - clauses_.term_eps) * (1 - clauses_.literal_eps));
    for (Index clause = 0; clause < clauses_.segments.count; ++clause) {
      const Rows fold = folded<kLogic == Clauses::kProduct>(clause);
      Rows by_falsity = raised(fold, p_less_one);
      each([&](int k) { by_falsity[k] *= gain; });
      share_out(clause, fold, by_falsity);
    }
    gradients_->write(gradient, rows);
  }

 private:
  static constexpr Index kChain = 32;  // it is short, because equal terms all round the same way

  template <class Body>
  static FF_INLINE void each(Body body) {
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) body(k);
  }

  void read(const Operand& table, Span rows) {
    truths_.read(table, rows);
    for (int label = 0; label < labels_ && rows.length < kRows; ++label) {
      std::fill(truths_.run(label) + rows.length, truths_.run(label) + kRows, T(0.5));
    }
  }

  // How a literal's falsity moves with its label's truth.
  FF_INLINE T slope_of(Index literal) const { return negated_[literal] ? T(1) : T(-1); }

  // What the logic folds: the shifted falsity, the falsity, or the truth.
  FF_INLINE Rows operand(Index literal) const {
    const T* run = truths_.run(label_[literal]);
    const T slope = kLogic == Clauses::kLukasiewicz ? -slope_of(literal) : slope_of(literal);
    const T base = slope < 0;
    Rows found;
    each([&](int k) {
      found[k] = slope * load(run + k * kLanes<T>) + base;
      if (kLogic == Clauses::kProduct) found[k] = literal_shift_.lo(found[k]);
    });
    return found;
  }

  template <bool kKeepsPrefixes>
  FF_INLINE Rows folded(Index clause) {
    const Index first = clauses_.segments.starts[clause],
                end = clauses_.segments.starts[clause + 1];
    if (kKeepsPrefixes && prefixes_.size() < std::size_t(end - first))
      prefixes_.resize(end - first);
    Rows fold = operand(first);
    for (Index literal = first + 1; literal < end; ++literal) {
      if (kKeepsPrefixes) prefixes_[literal - first] = fold;
      const Rows next = operand(literal);
      each([&](int k) {
        fold[k] = kLogic == Clauses::kProduct ? fold[k] * next[k]
                  : kLogic == Clauses::kGodel ? minimum(fold[k], next[k])
                                              : fold[k] + next[k];
      });
    }
    return fold;
  }

  FF_INLINE Rows raised(Rows fold, Exponent<T> exponent) const {
    Rows terms, powers;
    each([&](int k) {
      terms[k] =
          term_shift_.lo(kLogic == Clauses::kLukasiewicz ? larger(T(1) - fold[k], V{}) : fold[k]);
      powers[k] = exponent.whole == 0 ? T(0) * terms[k] + T(1) : terms[k];
    });
    if (exponent.whole < 0)
      each([&](int k) { powers[k] = Elementary<V>::pow(terms[k], exponent.value); });
    for (int power = 1; power < exponent.whole; ++power)
      each([&](int k) { powers[k] *= terms[k]; });
    return powers;
  }

  FF_INLINE void add_gradient(Index literal, const Rows& by_falsity) {
    T* run = gradients_->run(label_[literal]);
    each([&, slope = slope_of(literal)](int k) {
      store(run + k * kLanes<T>, load(run + k * kLanes<T>) + slope * by_falsity[k]);
    });
  }

  FF_INLINE void share_out(Index clause, const Rows& fold, Rows weight) {
    const Index first = clauses_.segments.starts[clause],
                end = clauses_.segments.starts[clause + 1];
    const V one = splat<V>(T(1));
    Rows share{};
    if constexpr (kLogic == Clauses::kProduct) {
      for (Index literal = end - 1; literal > first; --literal) {
        const Rows own = operand(literal), &before = prefixes_[literal - first];
        each([&](int k) { share[k] = weight[k] * before[k], weight[k] *= own[k]; });
        add_gradient(literal, share);
      }
      add_gradient(first, weight);
    } else if constexpr (kLogic == Clauses::kGodel) {
      Rows ties{};
      for (Index literal = first; literal < end; ++literal) {
        each([&, own = operand(literal)](int k) { ties[k] += own[k] > fold[k] ? V{} : one; });
      }
      each([&](int k) { weight[k] /= ties[k]; });
      for (Index literal = first; literal < end; ++literal) {
        each([&, own = operand(literal)](int k) { share[k] = own[k] > fold[k] ? V{} : weight[k]; });
        add_gradient(literal, share);
      }
    } else {
      each([&](int k) { share[k] = Gate<T>(0.5, 1)(weight[k], one, fold[k]); });
      for (Index literal = first; literal < end; ++literal) add_gradient(literal, share);
    }
  }

  const Clauses& clauses_;
  const std::int32_t* const label_ = clauses_.segments.column(Clauses::kLabel);
  const std::int32_t* const negated_ = clauses_.segments.column(Clauses::kNegated);
  const Shift<T> literal_shift_{clauses_.literal_eps}, term_shift_{clauses_.term_eps};
  int labels_;
  Tile<T> truths_;
  std::optional<Tile<T>> gradients_;
  std::vector<Rows> prefixes_;  // the product of the literals before each one
};

// With a gradient to fill, it returns 0. The table has two labels or more.
template <class T, Clauses::Logic kLogic>
double sum_tiles(const Clauses& clauses, const Operand& table, const Operand& gradient, Index rows,
                 int labels, Team& team) {
  constexpr int kRows = ClauseTile<T, kLogic>::kRows;
  std::vector<double> sums(ceil_div(rows, kRows));
  prepare_output(gradient, rows * labels);
  parallel_ranges(sums.size(), rows * (clauses.segments.tuples + labels), team,
                  [&](Index number, Index end) {
                    ClauseTile<T, kLogic> tile(clauses, labels);
                    for (; number < end; ++number) {
                      team.check();
                      const Index first = number * kRows;
                      const Span span{first * labels, labels,
                                      static_cast<int>(std::min<Index>(kRows, rows - first))};
                      if (gradient.data) {
                        tile.differentiate(table, gradient, span);
                      } else {
                        sums[number] = tile.sum(table, span);
                      }
                    }
                  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class T>
double sum_clauses(const Clauses& clauses, const Operand& table, const Operand& gradient,
                   Index rows, int labels, Team& team) {
  const auto sum = clauses.logic == Clauses::kProduct ? sum_tiles<T, Clauses::kProduct>
                   : clauses.logic == Clauses::kGodel ? sum_tiles<T, Clauses::kGodel>
                                                      : sum_tiles<T, Clauses::kLukasiewicz>;
  return sum(clauses, table, gradient, rows, labels, team);
}

}  // namespace fastfuzzy
