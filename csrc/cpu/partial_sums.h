// Adds runs to an output's totals, which are doubles. A run of floats first joins a few others that
// have the same place, since widening it costs more than computing it.
#pragma once

#include <memory>

#include "cpu/runs.h"

namespace fastfuzzy {

template <class T>
class Sums {
 public:
  // With `elements` of 0, each run is widened at once.
  explicit Sums(Index elements) : partial_(elements), terms_(elements) {}

  void begin(double* totals) { totals_ = totals; }

  FF_INLINE void add(const T* run, Span span) {
    if (span.step != 1 || partial_.empty() || span.length < kLanes<T>) {
      return add_run(run, span.length, totals_ + span.offset, span.step);
    }
    T* partial = &partial_[span.offset];
    const int whole = span.length / kLanes<T> * kLanes<T>;
    map_vectors(partial, whole, [=](int i) { return load(partial + i) + load(run + i); });
    for (int i = whole; i < span.length; ++i) partial[i] += run[i];
    std::uint8_t& terms = terms_[span.offset];
    if (!terms) waiting_.push_back(span);
    if (++terms > kChain) widen(span), terms = 1;
  }

  void end() {
    for (const Span& span : waiting_) widen(span), terms_[span.offset] = 0;
    waiting_.clear();
  }

 private:
  FF_NOINLINE void widen(Span span) {
    add_run(&partial_[span.offset], span.length, totals_ + span.offset, 1);
    std::fill_n(&partial_[span.offset], span.length, T(0));
  }

  double* totals_ = nullptr;
  std::vector<T> partial_;
  std::vector<std::uint8_t> terms_;  // in the run that starts at each element
  std::vector<Span> waiting_;
};

}  // namespace fastfuzzy
