// Clauses on a tile of rows, which is turned so that each label is a few vectors. It gives a block
// of clauses' terms, and shares their gradients out among the labels.
// fastfuzzy/_backends/cpu.py weighs a tile's memory before it calls for one.
#pragma once

#include <optional>

#include "cpu/kernels.h"
#include "cpu/tiles.h"
#include "cpu/truth_functions.h"

namespace fastfuzzy {

constexpr int kTileVectors = 4;

// A value for each row of a tile.
template <class T>
using Rows = std::array<Vec<T>, kTileVectors>;

template <class Body>
FF_INLINE void each_vector(Body body) {
#pragma GCC unroll 4
  for (int k = 0; k < kTileVectors; ++k) body(k);
}

struct Range {
  Index first, end;
};

template <class T>
class ClauseTile {
  using V = Vec<T>;

 public:
  static constexpr int kRows = kTileVectors * kLanes<T>;

  explicit ClauseTile(const Clauses& clauses)
      : clauses_(clauses), width_(clauses.width), values_(width_, kRows) {}

  void read(const Operand& table, Range rows) {
    values_.read(table, span_of(rows));
    for (int place = 0; place < width_ && rows.end - rows.first < kRows; ++place) {
      std::fill(values_.run(place) + (rows.end - rows.first), values_.run(place) + kRows, T(0.5));
    }
  }

  // Their gradients will be 0, which a NaN in them would spoil.
  void hide(const Rows<T>& counts) {
    for (int place = 0; place < width_; ++place) {
      each_vector([&](int k) {
        T* run = values_.run(place) + k * kLanes<T>;
        store(run, counts[k] != T(0) ? load(run) : splat<V>(T(0.5)));
      });
    }
  }

  // One function serves forward and backward, so that an extreme is found again bit for bit.
  FF_FLATTEN FF_NOINLINE void find_terms(Range block, Rows<T>* terms) const {
    switch (clauses_.logic) {
      case Clauses::kProduct:
        if (clauses_.of_truths) return map_clauses(block, terms, &ClauseTile::product_truth);
        return map_clauses(block, terms, &ClauseTile::product_falsity);
      case Clauses::kGodel:
        return map_clauses(block, terms, &ClauseTile::godel_term);
      case Clauses::kLukasiewicz:
        return map_clauses(block, terms, &ClauseTile::lukasiewicz_term);
    }
  }

  void clear_gradients() {
    if (!gradients_) gradients_.emplace(width_, kRows), carried_.resize(width_);
    for (int place = 0; place < width_; ++place) std::fill_n(gradients_->run(place), kRows, T(0));
    room_.assign(width_, kShares);
  }

  // Given the gradient by each clause's falsity, times the slope of the literals' shift.
  FF_FLATTEN FF_NOINLINE void share_out(Range block, const Rows<T>* terms, const Rows<T>* weights) {
    const auto each_clause = [&](auto share) {
      for (Index clause = block.first; clause < block.end; ++clause) {
        share(literals_of(clause), *terms++, *weights++);
      }
    };
    switch (clauses_.logic) {
      case Clauses::kProduct:
        return each_clause([&](Range own, auto&, auto& weight) { share_product(own, weight); });
      case Clauses::kGodel:
        return each_clause([&](Range own, auto&... given) { share_among_ties(own, given...); });
      case Clauses::kLukasiewicz:
        return each_clause([&](Range own, auto&, auto& weight) { share_sum(own, weight); });
    }
  }

  void write_gradients(const Operand& gradient, Range rows) {
    for (int place = 0; place < width_; ++place) {
      if (carried_[place]) carry_back(place);
    }
    gradients_->write(gradient, span_of(rows));
  }

 private:
  // So many shares are summed in T. They are few, because equal ones all round the same way.
  static constexpr int kShares = 128;

  Span span_of(Range rows) const {
    return {rows.first * width_, width_, static_cast<int>(rows.end - rows.first)};
  }

  FF_INLINE Range literals_of(Index clause) const { return {starts_[clause], starts_[clause + 1]}; }

  template <class Term>
  FF_INLINE void map_clauses(Range block, Rows<T>* terms, Term term) const {
    for (Index clause = block.first; clause < block.end; ++clause) {
      const Rows<T> found = (this->*term)(literals_of(clause));
      each_vector([&](int k) { (*terms)[k] = found[k]; });
      ++terms;
    }
  }

  // Where a literal's truth or falsity is read, and whether it is 1 minus what stands there.
  struct Source {
    int place;
    bool is_opposite;
  };

  FF_INLINE Source source_of(Index literal, bool is_truth) const {
    const bool is_labels_falsity = bool(negated_[literal]) == is_truth;
    return {label_[literal] + is_labels_falsity * falsities_, is_labels_falsity && !falsities_};
  }

  FF_INLINE Rows<T> side(Index literal, bool is_truth) const {
    const Source source = source_of(literal, is_truth);
    const T *run = values_.run(source.place), slope = kSlopes[source.is_opposite],
            base = kBases[source.is_opposite];
    Rows<T> found;
    each_vector([&](int k) { found[k] = slope * load(run + k * kLanes<T>) + base; });
    return found;
  }

  FF_INLINE Rows<T> shifted_falsity(Index literal) const {
    Rows<T> found = side(literal, false);
    each_vector([&](int k) { found[k] = shift_.lo(found[k]); });
    return found;
  }

  template <class Operand, class Combine>
  static FF_INLINE Rows<T> folded(Range literals, Operand operand, Combine combine) {
    Rows<T> fold = operand(literals.first);
    for (Index literal = literals.first + 1; literal < literals.end; ++literal) {
      each_vector([&, next = operand(literal)](int k) { fold[k] = combine(fold[k], next[k]); });
    }
    return fold;
  }

  FF_INLINE Rows<T> product_falsity(Range literals) const {
    return folded(
        literals, [&](Index literal) { return shifted_falsity(literal); },
        [](V a, V b) { return a * b; });
  }

  // As a sum of positive terms, so that a small truth keeps its digits.
  FF_INLINE Rows<T> product_truth(Range literals) const {
    return folded(
        literals,
        [&](Index literal) {
          Rows<T> found = side(literal, true);
          each_vector([&](int k) { found[k] = shift_.hi(found[k]); });
          return found;
        },
        [](V a, V b) { return Elementary<V>::multiply_add(T(1) - a, b, a); });
  }

  FF_INLINE Rows<T> godel_term(Range literals) const {
    const auto operand = [&](Index literal) { return side(literal, clauses_.of_truths); };
    if (clauses_.of_truths) return folded(literals, operand, maximum<V>);
    return folded(literals, operand, minimum<V>);
  }

  FF_INLINE Rows<T> sum_of_truths(Range literals) const {
    return folded(
        literals, [&](Index literal) { return side(literal, true); },
        [](V a, V b) { return a + b; });
  }

  FF_INLINE Rows<T> lukasiewicz_term(Range literals) const {
    Rows<T> found = sum_of_truths(literals);
    each_vector([&](int k) {
      const V truth = or_luk(found[k], V{});
      found[k] = clauses_.of_truths ? truth : T(1) - truth;
    });
    return found;
  }

  FF_INLINE void add_gradient(Index literal, const Rows<T>& by_falsity) {
    const Source source = source_of(literal, false);
    T* run = gradients_->run(source.place);
    each_vector([&, slope = kSlopes[source.is_opposite]](int k) {
      store(run + k * kLanes<T>, load(run + k * kLanes<T>) + slope * by_falsity[k]);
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

  // Each literal's share has the product of those before it, and of those after it.
  FF_INLINE void share_product(Range literals, Rows<T> weight) {
    const auto [first, end] = literals;
    if (prefixes_.size() < std::size_t(end - first)) prefixes_.resize(end - first);
    Rows<T> share, before = shifted_falsity(first);
    for (Index literal = first + 1; literal + 1 < end; ++literal) {
      each_vector([&, own = shifted_falsity(literal)](int k) {
        prefixes_[literal - first][k] = before[k], before[k] *= own[k];
      });
    }
    for (Index literal = end - 1; literal > first; --literal) {
      each_vector([&, own = shifted_falsity(literal)](int k) {
        share[k] = weight[k] * before[k], weight[k] *= own[k];
        before[k] = prefixes_[literal - 1 - first][k];
      });
      add_gradient(literal, share);
    }
    add_gradient(first, weight);
  }

  FF_INLINE void share_among_ties(Range literals, const Rows<T>& term, Rows<T> weight) {
    // The least is the truest. Where all the truths are small, their falsities may round alike.
    const auto rank = [&, toward_falsity = T(clauses_.of_truths ? -1 : 1)](Index literal) {
      Rows<T> found = side(literal, false);
      each_vector([&, truth = side(literal, true)](int k) {
        found[k] = toward_falsity * (term[k] - T(0.5)) > T(0) ? -truth[k] : found[k];
      });
      return found;
    };
    const V one = splat<V>(T(1));
    Rows<T> best = rank(literals.first), ties, share;
    ties.fill(one);
    for (Index literal = literals.first + 1; literal < literals.end; ++literal) {
      each_vector([&, own = rank(literal)](int k) {
        ties[k] = own[k] < best[k] ? one : own[k] > best[k] ? ties[k] : ties[k] + one;
        best[k] = minimum(best[k], own[k]);
      });
    }
    each_vector([&](int k) { weight[k] /= ties[k]; });
    for (Index literal = literals.first; literal < literals.end; ++literal) {
      each_vector(
          [&, own = rank(literal)](int k) { share[k] = own[k] > best[k] ? V{} : weight[k]; });
      add_gradient(literal, share);
    }
  }

  FF_INLINE void share_sum(Range literals, Rows<T> weight) {
    each_vector([&, sum = sum_of_truths(literals)](int k) {
      weight[k] = Gate<T>(0.5, 1)(weight[k], splat<V>(T(1)), sum[k]);
    });
    for (Index literal = literals.first; literal < literals.end; ++literal) {
      add_gradient(literal, weight);
    }
  }

  static constexpr T kSlopes[2] = {1, -1}, kBases[2] = {0, 1};

  const Clauses& clauses_;
  const Index* const starts_ = clauses_.segments.starts;
  const std::int32_t* const label_ = clauses_.segments.column(Clauses::kLabel);
  const std::int32_t* const negated_ = clauses_.segments.column(Clauses::kNegated);
  const Shift<T> shift_{clauses_.literal_eps};
  const int width_;
  const int falsities_ = clauses_.has_falsities ? width_ / 2 : 0;  // the first one's place
  Tile<T> values_;
  std::optional<Tile<T>> gradients_;
  std::vector<int> room_;  // for more shares in each gradient, before it is carried into doubles
  std::vector<std::unique_ptr<double[]>> carried_;
  std::vector<Rows<T>> prefixes_;  // the product of the literals before each one
};

}  // namespace fastfuzzy
