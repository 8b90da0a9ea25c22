// The sum of lo(falsity)^p over every clause and every row of a table of labels, and its gradient.
// A tile of rows is turned so that each label is a few vectors, and all the clauses run on that.
// fastfuzzy/_formula/clause_mean.py weighs a tile's memory before it calls this.
#pragma once

#include <numeric>
#include <optional>

#include "cpu/kernels.h"
#include "cpu/tiles.h"
#include "cpu/truth_functions.h"

namespace fastfuzzy {

template <class T, Clauses::Logic kLogic, bool kHasFalsities>
class ClauseTile {
  using V = Vec<T>;
  static constexpr int kVectors = 4;
  using Rows = std::array<V, kVectors>;

 public:
  static constexpr int kRows = kVectors * kLanes<T>;

  ClauseTile(const Clauses& clauses, int width)
      : clauses_(clauses), width_(width), values_(width, kRows) {}

  FF_FLATTEN double sum(const Operand& table, Span rows) {
    read(table, rows);
    const Exponent<T> p(clauses_.p);
    double totals[kRows]{};
    for (Index first = 0; first < clauses_.segments.count; first += kChain) {
      Rows sums{};
      for (Index clause = first; clause < std::min<Index>(first + kChain, clauses_.segments.count);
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
    if (!gradients_) gradients_.emplace(width_, kRows), carried_.resize(width_);
    for (int place = 0; place < width_; ++place) std::fill_n(gradients_->run(place), kRows, T(0));
    room_.assign(width_, kShares);
    const Exponent<T> p_less_one(clauses_.p - 1);
    const T gain = T(clauses_.weight * (1 - clauses_.term_eps) * (1 - clauses_.literal_eps));
    for (Index clause = 0; clause < clauses_.segments.count; ++clause) {
      const Rows fold = folded<kLogic == Clauses::kProduct>(clause);
      Rows by_falsity = raised(fold, p_less_one);
      each([&](int k) { by_falsity[k] *= gain; });
      share_out(clause, fold, by_falsity);
    }
    for (int place = 0; place < width_; ++place) {
      if (carried_[place]) carry_back(place);
    }
    gradients_->write(gradient, rows);
  }

 private:
  // So many terms are summed in T. They are few, because equal terms all round the same way.
  static constexpr int kChain = 32, kShares = 128;

  template <class Body>
  static FF_INLINE void each(Body body) {
#pragma GCC unroll 4
    for (int k = 0; k < kVectors; ++k) body(k);
  }

  void read(const Operand& table, Span rows) {
    values_.read(table, rows);
    for (int place = 0; place < width_ && rows.length < kRows; ++place) {
      std::fill(values_.run(place) + rows.length, values_.run(place) + kRows, T(0.5));
    }
  }

  // A literal's truth or falsity is the value at a place, or with a slope of -1, 1 minus that.
  struct Source {
    int place;
    T slope;
  };

  FF_INLINE Source source_of(Index literal, bool is_truth) const {
    const bool is_labels_truth = bool(negated_[literal]) != is_truth;
    if (kHasFalsities) return {label_[literal] + (is_labels_truth ? 0 : width_ / 2), T(1)};
    return {label_[literal], is_labels_truth ? T(1) : T(-1)};
  }

  FF_INLINE Rows side(Index literal, bool is_truth) const {
    const Source source = source_of(literal, is_truth);
    const T *run = values_.run(source.place), base = source.slope < 0;
    Rows found;
    each([&](int k) { found[k] = source.slope * load(run + k * kLanes<T>) + base; });
    return found;
  }

  // What the logic folds: the shifted falsity, the falsity, or the truth.
  FF_INLINE Rows operand(Index literal) const {
    Rows found = side(literal, kLogic == Clauses::kLukasiewicz);
    if (kLogic == Clauses::kProduct) each([&](int k) { found[k] = literal_shift_.lo(found[k]); });
    return found;
  }

  // The least is the truest. Where all the truths are small, their falsities may round alike.
  FF_INLINE Rows rank(Index literal, const Rows& least_falsity) const {
    Rows found = side(literal, false);
    each([&, truth = side(literal, true)](int k) {
      found[k] = least_falsity[k] > T(0.5) ? -truth[k] : found[k];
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
    const Source source = source_of(literal, false);
    T* run = gradients_->run(source.place);
    each([&](int k) {
      store(run + k * kLanes<T>, load(run + k * kLanes<T>) + source.slope * by_falsity[k]);
    });
    if (__builtin_expect(--room_[source.place] == 0, 0)) carry(source.place);
  }

  FF_NOINLINE void carry(int place) {
    if (!carried_[place]) carried_[place] = std::make_unique<double[]>(kRows);
    double* totals = carried_[place].get();
    T* run = gradients_->run(place);
    for (int row = 0; row < kRows; ++row) totals[row] += std::exchange(run[row], T(0));
    room_[place] = kShares;
  }

  void carry_back(int place) {
    double* totals = carried_[place].get();
    T* run = gradients_->run(place);
    for (int row = 0; row < kRows; ++row) run[row] = T(run[row] + std::exchange(totals[row], 0.0));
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
      Rows best = rank(first, fold), ties;
      ties.fill(one);
      for (Index literal = first + 1; literal < end; ++literal) {
        each([&, own = rank(literal, fold)](int k) {
          ties[k] = own[k] < best[k] ? one : own[k] > best[k] ? ties[k] : ties[k] + one;
          best[k] = minimum(best[k], own[k]);
        });
      }
      each([&](int k) { weight[k] /= ties[k]; });
      for (Index literal = first; literal < end; ++literal) {
        each([&, own = rank(literal, fold)](int k) {
          share[k] = own[k] > best[k] ? V{} : weight[k];
        });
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
  int width_;
  Tile<T> values_;
  std::optional<Tile<T>> gradients_;
  std::vector<int> room_;  // for more shares in each gradient, before it is carried into doubles
  std::vector<std::unique_ptr<double[]>> carried_;
  std::vector<Rows> prefixes_;  // the product of the literals before each one
};

// With a gradient to fill, it returns 0. The table has two columns or more.
template <class T, Clauses::Logic kLogic, bool kHasFalsities>
double sum_tiles(const Clauses& clauses, const Operand& table, const Operand& gradient, Index rows,
                 int width, Team& team) {
  constexpr int kRows = ClauseTile<T, kLogic, kHasFalsities>::kRows;
  std::vector<double> sums(ceil_div(rows, kRows));
  prepare_output(gradient, rows * width);
  parallel_ranges(sums.size(), rows * (clauses.segments.tuples + width), team,
                  [&](Index number, Index end) {
                    ClauseTile<T, kLogic, kHasFalsities> tile(clauses, width);
                    for (; number < end; ++number) {
                      team.check();
                      const Index first = number * kRows;
                      const Span span{first * width, width,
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

template <class T, Clauses::Logic kLogic>
auto summer_for(const Clauses& clauses) {
  return clauses.has_falsities ? sum_tiles<T, kLogic, true> : sum_tiles<T, kLogic, false>;
}

template <class T>
double sum_clauses(const Clauses& clauses, const Operand& table, const Operand& gradient,
                   Index rows, int width, Team& team) {
  const auto sum = clauses.logic == Clauses::kProduct ? summer_for<T, Clauses::kProduct>(clauses)
                   : clauses.logic == Clauses::kGodel
                       ? summer_for<T, Clauses::kGodel>(clauses)
                       : summer_for<T, Clauses::kLukasiewicz>(clauses);
  return sum(clauses, table, gradient, rows, width, team);
}

}  // namespace fastfuzzy
