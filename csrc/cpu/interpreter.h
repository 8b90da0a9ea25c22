// Runs a listing one run at a time. Each instruction is a vector loop over buffers that stay in the
// cache, so its dispatch costs little and no compiler is needed.
#pragma once

#include <optional>

#include "cpu/listing.h"
#include "cpu/logarithms.h"
#include "cpu/lone_power.h"
#include "cpu/partial_sums.h"

namespace fastfuzzy {

// What all threads of one call share.
struct Call {
  const Walk& walk;
  const Listing& listing;
  const Operands& operands;
  double p;
  Team& team;
};

template <class T>
class Interpreter {
  using V = Vec<T>;

 public:
  explicit Interpreter(const Call& call)
      : call_(call),
        memory_(new V[call.listing.vectors]),
        values_(call.listing.steps),
        upcoming_(call.listing.steps),
        tiles_(call.walk.tile_depth ? call.operands.size() : 0) {
    for (const Instruction& line : call.listing.code) {
      if (line.op == Op::kCrisp) continue;
      if (line.operand < 0 || !call.listing.streams[line.operand].is_tiled) continue;
      if (!tiles_[line.operand]) tiles_[line.operand].emplace(call.walk.tile_depth, call.walk.run);
    }
  }

  // A run of a reducer's argument. Whether that is still to be negated, the listing says.
  struct Reduced {
    const T* values;
    std::uintptr_t upcoming;  // worth prefetching
    bool lasts;               // as long as its tensor or tile, and not just until the next run

    FF_INLINE V operator()(int i) const { return load(values + i); }
    FF_INLINE void prefetch_next(int i) const { prefetch(upcoming + i * sizeof(T)); }
  };

  FF_INLINE Reduced reduced_values(const Cursor& cursor) {
    execute_stale(cursor);
    const Source source = call_.listing.reduced;
    const T* run = counted(source, cursor.length(), nullptr, scratch());
    const auto address = reinterpret_cast<std::uintptr_t>(run), upcoming = upcoming_[source.step];
    const auto own = reinterpret_cast<std::uintptr_t>(memory_.get());
    return {run, upcoming ? upcoming : address, address - own >= call_.listing.vectors * sizeof(V)};
  }

  // The mask of the run whose values were reduced last. A guard's lasts until the next run.
  FF_INLINE const std::uint8_t* mask(const Cursor& cursor, std::uint8_t* buffer) const {
    return mask_ ? mask_ : read_mask<T>(call_.operands[kMask], cursor.span(kMask), buffer);
  }

  // The same, but it lasts as long as the buffer.
  FF_INLINE const std::uint8_t* lasting_mask(const Cursor& cursor, std::uint8_t* buffer) const {
    if (!mask_) return mask(cursor, buffer);
    std::memcpy(buffer, mask_, padded<T>(cursor.length()));
    return buffer;
  }

  // If not null, the p-mean's argument is this input of a half type, which is left to the caller.
  const Operand* unconverted_input() const {
    return fuses_lone_ ? &call_.operands[call_.listing.lone_input] : nullptr;
  }

  // Stores the run of each output, or adds it to `sums[operand]` if there are any.
  FF_INLINE void emit_run(const Cursor& cursor, Sums<T>* const* sums = nullptr) {
    sums_ = sums;
    mask_ = read_mask<T>(call_.operands[kMask], cursor.span(kMask), mask_buffer_);
    execute_stale(cursor);
  }

 private:
  static constexpr unsigned kRunsBetweenChecks = 64;

  static FF_INLINE V one() { return splat<V>(T(1)); }

  T* scratch() { return reinterpret_cast<T*>(memory_.get()); }

  FF_FLATTEN FF_NOINLINE void execute_stale(const Cursor& cursor) {
    if (++runs_ % kRunsBetweenChecks == 0) check_for_interruption();
    const Listing& listing = call_.listing;
    const Instruction* end = listing.code.data() + listing.code.size();
    const int run_length = cursor.length();
    const auto span_of = [&](const Instruction& line) {
      return Span{cursor.offset(line.operand), line.run_stride, run_length};
    };
    for (const Instruction* line = listing.first_stale(cursor.moved()); line != end; ++line) {
      T* out = reinterpret_cast<T*>(memory_.get() + line->memory);
      if (line->is_lone && fuses_lone_) {
        if (line->op == Op::kPower) lone_power(*line, cursor);
      } else if (line->op == Op::kEmit) {
        emit(*line, cursor, span_of(*line));
      } else if (line->op == Op::kLoad) {
        values_[line->step] = fetch(*line, cursor, span_of(*line), out);
      } else if (line->op == Op::kCrisp || line->op == Op::kGuard) {
        values_[line->step] = static_cast<const T*>(crisp(*line, cursor, out));
      } else {
        if (line->operand >= 0 && !mask_) out = target_of(*line, cursor, span_of(*line), out);
        compute(*line, line->uniform ? 1 : run_length, out);
        values_[line->step] = out;
      }
    }
  }

  FF_NOINLINE void check_for_interruption() { call_.team.check(); }

  FF_NOINLINE const void* crisp(const Instruction& line, const Cursor& cursor, void* out) {
    const int length = line.uniform ? 1 : cursor.length();
    const auto run = [&](Source source) {
      return CrispRun{source.step < 0 ? nullptr : values_[source.step], source.uniform};
    };
    if (line.op == Op::kGuard) return mask_ = as_mask(line.sources[0], length, out);
    if (line.crisp == Crisp::kRead) {
      const Span span{cursor.offset(line.operand), line.run_stride, length};
      return read_crisp(call_.operands[line.operand], span, out);
    }
    if (line.crisp == Crisp::kInteger) {
      const Index value = Index(line.parameters[0]) * (Index{1} << 32) + Index(line.parameters[1]);
      return std::memcpy(out, &value, sizeof value);
    }
    compute_crisp(line.crisp, run(line.sources[0]), run(line.sources[1]), length, out);
    return out;
  }

  FF_NOINLINE const std::uint8_t* as_mask(Source truths, int length, void* buffer) const {
    return read_mask<T>({const_cast<T*>(values_[truths.step]), DType::kBool},
                        {0, !truths.uniform, length}, static_cast<std::uint8_t*>(buffer));
  }

  FF_INLINE const T* fetch(const Instruction& line, const Cursor& cursor, Span span, T* buffer) {
    const Operand& operand = call_.operands[line.operand];
    if (line.uniform) {
      with_storage<T>(operand,
                      [&](const auto* data) { store(buffer, splat<V>(T(data[span.offset]))); });
      return buffer;
    }
    const Stream stream = call_.listing.streams[line.operand];
    if (stream.is_tiled) {
      const int place = cursor.place_in_tile();
      if (place == 0) tiles_[line.operand]->read(operand, span);
      if (stream.next_run) upcoming_[line.step] = share_of_tile(operand, span, place, 1);
      return tiles_[line.operand]->run(place);
    }
    // The lanes past a ragged run's end never count, so they may hold the tensor's next values.
    if (span.step == 1 && size_of(operand.dtype) == sizeof(T) &&
        span.offset + padded<T>(span.length) <= stream.extent) {
      if (stream.next_run)
        upcoming_[line.step] = address_of(operand, span.offset + stream.next_run);
      return static_cast<const T*>(operand.data) + span.offset;
    }
    copy_in(operand, span, buffer, stream.next_run);
    return buffer;
  }

  // The memory of this tile or a later one, in as many shares as the tile has runs.
  static FF_INLINE std::uintptr_t share_of_tile(const Operand& operand, Span span, int place,
                                                int tiles_ahead) {
    const Index tile = span.offset - place + tiles_ahead * span.length * span.step;
    return address_of(operand, tile + place * span.length);
  }

  // Where to compute an output's run.
  FF_INLINE T* target_of(const Instruction& line, const Cursor& cursor, Span span,
                         T* buffer) const {
    if (!call_.listing.streams[line.operand].is_tiled) {
      return run_target(call_.operands[line.operand], span, buffer);
    }
    return tiles_[line.operand]->run(cursor.place_in_tile());
  }

  // Reads the vector at an index, and prefetches that of a large input's next run. Spread over a
  // loop, prefetches overlap with its work.
  FF_INLINE auto streaming(Source source, const T* run) const {
    const std::uintptr_t upcoming = upcoming_[source.step];
    return [run, ahead = upcoming ? upcoming : reinterpret_cast<std::uintptr_t>(run)](int i) {
      prefetch(ahead + i * sizeof(T));
      return load(run + i);
    };
  }

  // The one place where an op meets its maths. The compiler warns of a missing case.
  FF_INLINE void compute(const Instruction& line, int length, T* out) {
    const auto [first, second] = line.parameters;
    const auto unary = [&](auto op) {
      map_vectors(out, length, [=, x = lanes(line.sources[0])](int i) { return op(x(i)); });
    };
    const auto binary = [&](auto op) { map_pairs(line, length, out, op); };
    const auto ternary = [&](auto op) { map_triples(line, length, out, op); };
    switch (line.op) {
      case Op::kConstant:
        return store(out, splat<V>(T(first)));
      case Op::kP:
        return store(out, splat<V>(Exponent<T>(call_.p).value));
      case Op::kNot:
        return unary([](V u) { return T(1) - u; });
      case Op::kLo:
        return unary([shift = Shift<T>(first)](V u) { return shift.lo(u); });
      case Op::kAnd:
        return binary([shift = Shift<T>(first)](V u, V v) { return And::value(shift, u, v); });
      case Op::kOr:
        if (!call_.listing.keeps_ties) {
          return binary([shift = Shift<T>(first)](V u, V v) { return Or::in_order(shift, u, v); });
        }
        return binary([shift = Shift<T>(first)](V u, V v) { return Or::value(shift, u, v); });
      case Op::kPull:
        return binary([shift = Shift<T>(first).times(second * (1 - first))](V w, V u) {
          return w * shift.lo(u);
        });
      case Op::kMinimum:
        return binary([](V u, V v) { return minimum(u, v); });
      case Op::kMaximum:
        return binary([](V u, V v) { return maximum(u, v); });
      case Op::kResiduum:
        return ternary([held = T(first)](V u, V v, V w) { return residuum(u, v, w, held); });
      case Op::kGate:
        return ternary([gate = Gate<T>(first, second)](V w, V x, V y) { return gate(w, x, y); });
      case Op::kAndLuk:
        return binary([](V u, V v) { return and_luk(u, v); });
      case Op::kOrLuk:
        return binary([](V u, V v) { return or_luk(u, v); });
      case Op::kSumGate:
        if (first > 0) {
          return ternary(
              [gate = Gate<T>(0.5, second)](V w, V u, V v) { return gate(w, u + v, one()); });
        }
        return ternary(
            [gate = Gate<T>(0.5, second)](V w, V u, V v) { return gate(w, one(), u + v); });
      case Op::kGoguen:
        return binary([shift = Shift<T>(first), is_falsity = second != 0](V u, V v) {
          return is_falsity ? Goguen::falsity(shift, u, v) : Goguen::value(shift, u, v);
        });
      case Op::kGoguenPull:
        return ternary([shift = Shift<T>(first), sign = T(second)](V w, V u, V v) {
          return shift.lo(u) <= v ? V{} : sign * w / shift.lo(u);
        });
      case Op::kSigmoid:
        return sigmoids(values_[line.sources[0].step], T(line.sources[0].negated ? -first : first),
                        T(line.sources[0].negated * first), length, out);
      case Op::kLogSigmoid:
        return unary([side = T(first)](V z) { return log_sigmoid(side * z); });
      case Op::kLog:
        return unary([shift = Shift<T>(first)](V u) { return Elementary<V>::log(shift.lo(u)); });
      case Op::kLogOfPair:
        return map_vectors(
            out, length,
            [shift = Shift<T>(first), u = lanes(line.sources[0]),
             v = lanes(line.sources[1])](int i) { return log_of_pair(shift, u(i), v(i)); });
      case Op::kNotExp:
        return unary([](V x) { return Elementary<V>::not_exp(x); });
      case Op::kExp:
        return unary([](V x) { return Elementary<V>::exp(x); });
      case Op::kLogAdd:
        return map_costly(line, length, out, [](V x, V y) { return log_add(x, y); });
      case Op::kLogOr:
        return map_costly(line, length, out, [](V x, V y) { return log_or(x, y); });
      case Op::kLogNot:
        return unary([](V x) { return log_not(x); });
      case Op::kRatio:
        return map_costly(line, length, out, [](V x, V y) { return ratio(x, y); });
      case Op::kWeight:
        return weight(line, T(second * (1 - first)), length, out);
      case Op::kPower:
        return power(line, Shift<T>(first), Exponent<T>(call_.p - second), length, out);
      case Op::kLogRatio:
        return log_ratio(line, Shift<T>(first), length, out);
      case Op::kAdd:
        return binary([](V x, V y) { return x + y; });
      case Op::kMultiply:
        return binary([](V x, V y) { return x * y; });
      case Op::kDivide:
        return binary([](V x, V y) { return x / y; });
      case Op::kPow:
        return pow(line, T(first), length, out);
      case Op::kSelect:
        return ternary([](V condition, V x, V y) { return condition != T(0) ? x : y; });
      case Op::kHolds:
        return map_vectors(
            out, length,
            [=, truths = as_mask(line.sources[0], line.uniform ? kLanes<T> : length, scratch())](
                int i) { return kept<T>(truths + i, one()); });
      case Op::kCrisp:
      case Op::kGuard:
      case Op::kLoad:
      case Op::kEmit:
        break;
    }
  }

  static FF_INLINE int index_mask(Source source) { return source.uniform ? 0 : ~0; }

  // Reads any source, for the ops whose own work hides what that generality costs.
  FF_INLINE auto lanes(Source source) const {
    const T sign = source.negated ? -1 : 1, base = source.negated;
    return [=, data = values_[source.step], mask = index_mask(source)](int i) {
      return sign * load(data + (i & mask)) + base;
    };
  }

  // Calls `body` with the cheapest reader of this one source.
  template <class Body>
  FF_INLINE void with_lanes(Source source, Body&& body) const {
    const T* data = values_[source.step];
    if (source.uniform) return body([value = load(data)](int) { return value; });
    if (upcoming_[source.step]) {
      const T sign = source.negated ? -1 : 1, base = source.negated;
      return body([=, value = streaming(source, data)](int i) { return sign * value(i) + base; });
    }
    if (source.negated) return body([data](int i) { return T(1) - load(data + i); });
    body([data](int i) { return load(data + i); });
  }

  // The same with only two kinds of reader, since three sources make a loop for each combination.
  template <class Body>
  FF_INLINE void with_signed_lanes(Source source, Body&& body) const {
    const T* data = values_[source.step];
    if (source.uniform) return body([value = load(data)](int) { return value; });
    const T sign = source.negated ? -1 : 1, base = source.negated;
    body([=](int i) { return sign * load(data + i) + base; });
  }

  template <class Binary>
  FF_INLINE void map_pairs(const Instruction& line, int length, T* out, Binary op) const {
    with_lanes(line.sources[0], [&](auto x) {
      with_lanes(line.sources[1],
                 [&](auto y) { map_vectors(out, length, [=](int i) { return op(x(i), y(i)); }); });
    });
  }

  template <class Ternary>
  FF_FLATTEN FF_NOINLINE void map_triples(const Instruction& line, int length, T* out,
                                          Ternary op) const {
    with_signed_lanes(line.sources[0], [&](auto x) {
      with_signed_lanes(line.sources[1], [&](auto y) {
        with_signed_lanes(line.sources[2], [&](auto z) {
          map_vectors(out, length, [=](int i) { return op(x(i), y(i), z(i)); });
        });
      });
    });
  }

  // One loop for any two sources.
  template <class Binary>
  FF_FLATTEN FF_NOINLINE void map_costly(const Instruction& line, int length, T* out,
                                         Binary op) const {
    map_vectors(out, length, [=, x = lanes(line.sources[0]), y = lanes(line.sources[1])](int i) {
      return op(x(i), y(i));
    });
  }

  FF_FLATTEN FF_NOINLINE void pow(const Instruction& line, T order, int length, T* out) const {
    const auto bases = lanes(line.sources[0]), exponents = lanes(line.sources[1]);
    if (!line.sources[1].uniform) {
      return map_vectors(out, length, [=](int i) {
        const V x = bases(i), exponent = exponents(i) - order;
        const auto is_at_a_pole = (x == T(0)) & (exponent * order < T(0));
        return is_at_a_pole ? V{} : any_power(x, exponent);
      });
    }
    const T exponent = exponents(0)[0] - order;
    with_any_power(exponent, [&](auto raise) {
      if (!(exponent * order < 0)) {
        return map_vectors(out, length, [=](int i) { return raise(bases(i)); });
      }
      map_vectors(out, length, [=](int i) { return bases(i) == T(0) ? V{} : raise(bases(i)); });
    });
  }

  // Calls `body` with a reader of m as a divisor. One m for the whole run is inverted just once.
  template <class Body>
  FF_INLINE void with_scales(Source m, Body&& body) const {
    const T* data = values_[m.step];
    if (m.uniform) return body([scale = Scale<T, V>::of(load(data))](int) { return scale; });
    body([data](int i) { return Divisor<T, V>::of(load(data + i)); });
  }

  FF_FLATTEN FF_NOINLINE void power(const Instruction& line, Shift<T> shift, Exponent<T> exponent,
                                    int length, T* out) {
    const Source w = line.sources[0], u = line.sources[1], m = line.sources[2];
    const T *weights = values_[w.step], *truths = values_[u.step], *largest = values_[m.step];
    const T sign = u.negated ? -1 : 1, base = u.negated;
    const auto term = [=, truth = streaming(u, truths)](int i) {
      return shift.lo(sign * truth(i) + base);
    };
    if (m.uniform && *largest != latest_m_) {
      latest_scale_ = Scale<T, V>::of(splat<V>(latest_m_ = *largest));
    }
    with_power(exponent, [&](auto raise) {
      if (w.uniform && m.uniform) {
        return map_vectors(out, length, [=, weight = load(weights), scale = latest_scale_](int i) {
          return weight * raise(term(i), scale);
        });
      }
      const int w_mask = index_mask(w), u_mask = index_mask(u), m_mask = index_mask(m);
      map_vectors(out, length, [=](int i) {
        const auto scale = Divisor<T, V>::of(load(largest + (i & m_mask)));
        return load(weights + (i & w_mask)) * raise(term(i & u_mask), scale);
      });
    });
  }

  // The listing knows the layouts, but only the call knows the dtypes and whether there is a mask.
  bool can_fuse_lone_instructions() const {
    const int input = call_.listing.lone_input, output = call_.listing.lone_output;
    if (input < 0 || call_.operands[kMask].data) return false;
    const DType dtype = call_.operands[input].dtype;
    return output < 0 ? size_of(dtype) < int(sizeof(T)) : dtype == call_.operands[output].dtype;
  }

  FF_INLINE void lone_power(const Instruction& line, const Cursor& cursor) const {
    const int input = call_.listing.lone_input, output = call_.listing.lone_output;
    const bool is_tiled = call_.listing.streams[input].is_tiled;
    if (is_tiled && cursor.place_in_tile() > 0) return;
    const auto rows = [&](int operand) {
      return is_tiled ? cursor.span(operand) : Span{cursor.offset(operand), 0, 1};
    };
    const auto [w, u, m, p] = line.sources;
    const auto [eps, order] = line.parameters;
    const int length = is_tiled ? call_.walk.tile_depth : cursor.length();
    const LonePower<T> power{Shift<T>(eps),   Exponent<T>(call_.p - order),
                             u.negated,       values_[w.step],
                             values_[m.step], length};
    power(call_.operands[input], rows(input), call_.operands[output], rows(output));
  }

  FF_FLATTEN FF_NOINLINE void weight(const Instruction& line, T gain, int length, T* out) const {
    const auto w = lanes(line.sources[0]), s = lanes(line.sources[1]), n = lanes(line.sources[2]);
    for (int i = 0; i < length; i += kLanes<T>) {
      store(out + i, gain * w(i) * root_.weight(s(i), n(i)));
    }
  }

  FF_FLATTEN FF_NOINLINE void log_ratio(const Instruction& line, Shift<T> shift, int length,
                                        T* out) const {
    with_scales(line.sources[1], [&](auto scale) {
      map_vectors(out, length, [=, u = lanes(line.sources[0])](int i) {
        const V t = shift.lo(u(i));
        return t == T(0) ? V{} : Elementary<V>::log(scale(i).quick(t));
      });
    });
  }

  // A whole run, with zeros where the mask is false: 0 times an unchecked NaN would not be 0.
  FF_INLINE const T* counted(Source source, int length, const std::uint8_t* mask, T* buffer) const {
    const T* data = values_[source.step];
    if (!source.uniform && !mask) return data;
    with_mask<T>(mask, [&](auto keep) {
      const int within = index_mask(source);
      map_vectors(buffer, length, [=](int i) { return keep(i, load(data + (i & within))); });
    });
    return buffer;
  }

  FF_INLINE void emit(const Instruction& line, const Cursor& cursor, Span span) {
    const Operand& output = call_.operands[line.operand];
    if (sums_ && sums_[line.operand]) {
      return sums_[line.operand]->add(counted(line.sources[0], span.length, mask_, scratch()),
                                      span);
    }
    const Stream stream = call_.listing.streams[line.operand];
    T* target = target_of(line, cursor, span, scratch());
    const T* run = counted(line.sources[0], span.length, mask_, target);
    if (!stream.is_tiled) return deliver_run(output, span, run);
    if (run != target) map_vectors(target, span.length, [run](int i) { return load(run + i); });
    const int place = cursor.place_in_tile();
    if (stream.next_run) {
      prefetch_all(share_of_tile(output, span, place, 0), span.length * size_of(output.dtype));
    }
    if (place + 1 == call_.walk.tile_depth) {
      tiles_[line.operand]->write(output, {span.offset - place, span.step, span.length});
    }
  }

  const Call& call_;
  const Root<T> root_{call_.p};
  std::unique_ptr<V[]> memory_;
  std::vector<const T*> values_;               // each step's run: in `memory_`, or in a tensor
  std::vector<std::uintptr_t> upcoming_;       // for a load of a large input, its next run
  std::vector<std::optional<Tile<T>>> tiles_;  // by operand
  const bool fuses_lone_ = can_fuse_lone_instructions();
  T latest_m_ = std::numeric_limits<T>::quiet_NaN();  // many runs have one, and dividing is slow
  Scale<T, V> latest_scale_;
  Sums<T>* const* sums_ = nullptr;
  const std::uint8_t* mask_ = nullptr;
  Buffer<std::uint8_t> mask_buffer_;
  unsigned runs_ = 0;
};

}  // namespace fastfuzzy
