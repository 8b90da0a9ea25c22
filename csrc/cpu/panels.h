// A program on a list of tuples whose tables are short along their sparse axes, as a hierarchy's
// are. A thread takes a *panel*, which is a stretch of the dense axes, into slabs. It then goes
// through all the tuples once, and folds every output into a slab of its own.
// fastfuzzy/_backends/panels.py decides where that pays.
#pragma once

#include "cpu/folds.h"
#include "cpu/slabs.h"
#include "cpu/sparse.h"

namespace fastfuzzy {

template <class T, int kWidth>
class PanelWorker {
  using V = Vec<T>;
  using Table = Panels::Table;
  // As much of a line as fits a register.
  static constexpr int kPiece = std::min(kWidth, kLanes<T>);
  using Piece = typename VectorOf<T, kPiece>::type;

 public:
  static constexpr int kLines = kGatheredRun / kWidth;  // in one run of the interpreter

  PanelWorker(const Panels& panels, const Call& shared, const PanelOperands& given, int first_load)
      : panels_(panels),
        given_(given),
        first_load_(first_load),
        memory_(new V[given.tensors.size() * kPitch / kLanes<T>]()),
        buffers_(buffers()),
        call_{shared.walk, shared.listing, buffers_, shared.p, shared.team},
        interpreter_(call_),
        cursor_(shared.walk),
        held_(given.tensors.size()) {
    cursor_.seek(0);
    for (int operand = kFirstOutput; operand < operands(); ++operand) {
      Held& held = held_[operand];
      held.owner = owner_of(operand);
      if (held.owner != operand) continue;
      held.slab.emplace(table(operand).places);
      if (operand < first_load_ && panels_.fold == Panels::kSum) {
        held.room.resize(table(operand).places), held.carried.resize(table(operand).places);
      }
    }
    if (panels_.fold == Panels::kExtreme) ties_.emplace(table(kFirstOutput).places);
  }

  // Outputs that lack the dense axes go into `totals`, by operand and then by place.
  FF_FLATTEN FF_NOINLINE void run(const Index* origins, int lanes,
                                  std::vector<std::vector<double>>& totals) {
    const auto patch = [&](int operand) {
      const Table& own = table(operand);
      return Patch{origins[operand], own.stride, panels_.dense.strides[operand].back(), own.places,
                   lanes};
    };
    for (int operand = kFirstOutput; operand < operands(); ++operand) {
      if (held_[operand].owner == operand) take_in(operand, patch(operand));
    }
    upcoming_.clear();
    for (int operand = kFirstOutput; operand < operands(); ++operand) {
      // A table's two sides come from the same memory.
      if (held_[operand].owner != operand || table(operand).side < 0) continue;
      upcoming_.push_back(Upcoming::after(given_.tensors[operand], patch(operand), runs_));
    }
    for (Index first = 0; first < given_.tuples.tuples; first += kLines) {
      const int count = static_cast<int>(std::min<Index>(kLines, given_.tuples.tuples - first));
      for (int load = first_load_; load < operands(); ++load) {
        if (table(load).column >= 0) gather(load, first, count);
      }
      for (Upcoming& next : upcoming_) next.prefetch_a_share();
      interpreter_.emit_run(cursor_);
      fold_outputs(first, count);
    }
    if (ties_) return write_extremes(patch(kFirstOutput));
    for (int output = kFirstOutput; output < first_load_; ++output) {
      if (held_[output].owner == output) deliver(output, patch(output), totals[output]);
    }
  }

 private:
  static constexpr int kFirstOutput = kMask + 1;
  static constexpr int kPitch = kGatheredRun + 2 * kLanes<T>;

  struct Held {
    int owner;  // of the slab. Operands that are one tensor share it
    std::optional<Slab<T, kWidth>> slab;
    std::pair<Index, int> latest{};  // the origin and the lanes of what the slab holds
    std::vector<int> room;  // for more terms in each line, before it is carried into doubles
    std::vector<std::unique_ptr<double[]>> carried;
  };

  int operands() const { return static_cast<int>(given_.tensors.size()); }
  const Table& table(int operand) const { return panels_.tables[operand]; }
  const Slab<T, kWidth>& slab(int operand) const { return *held_[held_[operand].owner].slab; }
  T* buffer(int operand) const { return reinterpret_cast<T*>(memory_.get()) + operand * kPitch; }
  T sign() const { return panels_.reducer.kind == Reducer::kMinimum ? -1 : 1; }

  Operands buffers() const {
    Operands found{{nullptr, DType::kBool}};
    const DType dtype = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
    for (int operand = kFirstOutput; operand < operands(); ++operand) {
      found.push_back({buffer(operand), dtype});
    }
    return found;
  }

  // fastfuzzy/_runtime/on_panels.py gives two outputs one tensor only if they share a slab here.
  int owner_of(int operand) const {
    for (int other = operand < first_load_ ? kFirstOutput : first_load_; other < operand; ++other) {
      const bool is_alike = table(other).stride == table(operand).stride &&
                            table(other).places == table(operand).places &&
                            table(other).side == table(operand).side &&
                            panels_.dense.strides[other] == panels_.dense.strides[operand];
      if (is_alike && given_.tensors[other].data == given_.tensors[operand].data) return other;
    }
    return operand;
  }

  void take_in(int operand, Patch patch) {
    Held& held = held_[operand];
    if (operand < first_load_) {
      std::fill(held.room.begin(), held.room.end(), kChain);
      if (given_.adds[operand]) return held.slab->read(given_.tensors[operand], patch);
      if (ties_) ties_->fill(0);
      return held.slab->fill(ties_ ? Extreme<T>::kStart : T(panels_.neutral()));
    }
    const std::pair wanted{patch.origin, patch.lanes};
    if (std::exchange(held.latest, wanted) == wanted) return;
    held.slab->read(given_.tensors[operand], patch);
    if (const int side = table(operand).side) {
      sigmoids(held.slab->line(0), T(side), T(0), patch.places * kWidth, held.slab->line(0));
    }
    for (int load = operand; load < operands(); ++load) {
      if (held_[load].owner != operand || table(load).column >= 0) continue;
      for (int line = 0; line < kLines; ++line) {
        std::copy_n(held.slab->line(0), kWidth, buffer(load) + line * kWidth);
      }
    }
  }

  FF_INLINE void gather(int load, Index first, int count) {
    const std::int32_t* places = given_.tuples.column(table(load).column) + first;
    const T* lines = slab(load).line(0);
    T* target = buffer(load);
#pragma GCC unroll 2
    for (int line = 0; line < count; ++line) {
      each_piece([&, source = lines + places[line] * kWidth](int i) {
        put(target + line * kWidth + i, get(source + i));
      });
    }
  }

  template <class Body>
  static FF_INLINE void each_piece(Body body) {
#pragma GCC unroll 8
    for (int i = 0; i < kWidth; i += kPiece) body(i);
  }

  // The types tell the compiler that no pointer or count has changed.
  static FF_INLINE Piece get(const T* source) { return *reinterpret_cast<const Piece*>(source); }
  static FF_INLINE void put(T* target, Piece piece) { *reinterpret_cast<Piece*>(target) = piece; }

  // Calls body(place, the offset of its line in the slab, that of the line in the buffer).
  template <class Body>
  FF_INLINE void for_each_line(int output, Index first, int count, Body body) const {
    static constexpr std::int32_t kNoColumn[kLines]{};
    const int column = table(output).column;
    const std::int32_t* places = column < 0 ? kNoColumn : given_.tuples.column(column) + first;
    for (int line = 0; line < count; ++line) {
      body(places[line], places[line] * kWidth, line * kWidth);
    }
  }

  FF_INLINE void fold_outputs(Index first, int count) {
    if (ties_) return fold_extremes(first, count);
    for (int output = kFirstOutput; output < first_load_; ++output) {
      Held& held = held_[held_[output].owner];
      T* const lines = held.slab->line(0);
      const T* const values = buffer(output);
      if (panels_.fold == Panels::kPeak) {
        for_each_line(output, first, count, [&](int, int at, int from) {
          each_piece([&](int i) {
            put(lines + at + i, larger(get(lines + at + i), get(values + from + i)));
          });
        });
        continue;
      }
      for_each_line(
          output, first, count, [&, room = held.room.data()](int place, int at, int from) {
            each_piece(
                [&](int i) { put(lines + at + i, get(lines + at + i) + get(values + from + i)); });
            if (__builtin_expect(--room[place] == 0, 0)) carry(held, place);
          });
    }
  }

  // The values have the reducer's sign. A second output says which of them count.
  FF_INLINE void fold_extremes(Index first, int count) {
    T *const best = slab(kFirstOutput).line(0), *const ties = ties_->line(0);
    const T *const values = buffer(kFirstOutput), *const counts = buffer(kFirstOutput + 1);
    const auto fold = [&](auto tally_at) {
      for_each_line(kFirstOutput, first, count, [&](int, int at, int from) {
        each_piece([&](int i) {
          const Tally<Piece> known{get(best + at + i), get(ties + at + i)};
          const Tally<Piece> merged = Extreme<T>::merge(known, tally_at(from + i));
          put(best + at + i, merged.value), put(ties + at + i, merged.n);
        });
      });
    };
    if (first_load_ == kFirstOutput + 1) {
      return fold([&](int i) { return Tally<Piece>{get(values + i), splat<Piece>(T(1))}; });
    }
    fold([&](int i) {
      const Piece n = get(counts + i);
      return Tally<Piece>{n != T(0) ? get(values + i) : splat<Piece>(Extreme<T>::kStart), n};
    });
  }

  static FF_NOINLINE void carry(Held& held, int place) {
    if (!held.carried[place]) held.carried[place] = std::make_unique<double[]>(kWidth);
    double* __restrict totals = held.carried[place].get();
    T* __restrict line = held.slab->line(place);
    for (int lane = 0; lane < kWidth; ++lane) totals[lane] += std::exchange(line[lane], T(0));
    held.room[place] = kChain;
  }

  void deliver(int output, Patch patch, std::vector<double>& totals) {
    Held& held = held_[output];
    for (int place = 0; place < static_cast<int>(held.carried.size()); ++place) {
      double* carried = held.carried[place].get();
      T* line = held.slab->line(place);
      for (int lane = 0; carried && lane < kWidth; ++lane) {
        line[lane] = T(line[lane] + std::exchange(carried[lane], 0.0));
      }
    }
    if (totals.empty()) return held.slab->write(given_.tensors[output], patch);
    for (int place = 0; place < patch.places; ++place) {
      const T* line = held.slab->line(place);
      for (int lane = 0; lane < patch.lanes; ++lane) {
        totals[place] = panels_.combined(totals[place], line[lane]);
      }
    }
  }

  // The state's s is 0, and Python has written it.
  void write_extremes(Patch patch) {
    const Operand& state = given_.state;
    const auto plane = [&](int number) {
      return Operand{static_cast<T*>(state.data) + number * given_.plane_stride, state.dtype};
    };
    const Slab<T, kWidth>& found = slab(kFirstOutput);
    T *const values = found.line(0), *const ties = ties_->line(0);
    const int count = patch.places * kWidth;
    map_vectors(values, count, [&, sign = sign()](int i) {
      return load(ties + i) == T(0) ? V{} : sign * load(values + i);
    });
    found.write(plane(0), patch);
    ties_->write(plane(2), patch);
    map_vectors(values, count, [&, reducer = panels_.reducer](int i) {
      const V n = load(ties + i), result = Extreme<T>::result(reducer, load(values + i), n);
      return n == T(0) ? splat<V>(T(reducer.empty)) : result;
    });
    found.write(given_.tensors[kFirstOutput], patch);
  }

  const Panels& panels_;
  const PanelOperands& given_;
  const int first_load_;
  std::unique_ptr<V[]> memory_;
  Operands buffers_;
  Call call_;
  Interpreter<T> interpreter_;
  Cursor cursor_;
  std::vector<Held> held_;  // by operand
  std::optional<Slab<T, kWidth>> ties_;
  const Index runs_ = ceil_div(given_.tuples.tuples, kLines);
  std::vector<Upcoming> upcoming_;
};

template <class T>
class PanelsIn : public PanelKernel {
 public:
  PanelsIn(const Program& program, const Panels& panels)
      : panels_(panels),
        operands_(static_cast<int>(panels.tables.size())),
        first_load_(program.first_load()),
        walk_(grid_of_buffers()),
        listing_(program, walk_, kLanes<T>) {
    const Grid& dense = panels.dense;
    for (int axis = 0; axis < dense.rank(); ++axis) {
      const Index step = axis + 1 == dense.rank() ? panels.width : 1;
      std::vector<Index> strides;
      for (const auto& operand : dense.strides) strides.push_back(operand[axis] * step);
      panel_axes_.add_axis(ceil_div(dense.sizes[axis], step), strides);
    }
  }

  void run(const PanelOperands& given, double p, Team& team) const override {
    // The chunks do not depend on the thread count, so neither do the bits of a result.
    const Index chunks = std::min(kMostChunks, panel_axes_.count);
    std::vector<Totals> totals(chunks, Totals(operands_));
    for (int output = kMask + 1; output < first_load_; ++output) {
      const Index places = panels_.tables[output].places;
      if (varies(output)) prepare_output(given.tensors[output], places * panels_.dense.elements());
      for (Totals& own : totals) own[output].resize(varies(output) ? 0 : places, panels_.neutral());
    }
    const Call shared{walk_, listing_, given.tensors, p, team};
    const Index work = given.tuples.tuples * panels_.dense.elements();
    parallel_ranges(chunks, work, team,
                    [&](Index first, Index end) { run_chunks(shared, given, totals, first, end); });
    for (int output = kMask + 1; output < first_load_; ++output) {
      for (int place = 0; place < static_cast<int>(totals[0][output].size()); ++place) {
        double total = panels_.neutral();
        for (const Totals& own : totals) total = panels_.combined(total, own[output][place]);
        const T rounded = T(total);
        write_run(given.tensors[output], {place * panels_.tables[output].stride, 0, 1}, &rounded);
      }
    }
  }

 private:
  using Totals = std::vector<std::vector<double>>;
  static constexpr Index kMostChunks = 64;

  bool varies(int operand) const {
    const auto& strides = panels_.dense.strides[operand];
    return std::any_of(strides.begin(), strides.end(), [](Index stride) { return stride != 0; });
  }

  Grid grid_of_buffers() const {
    Grid grid{{1, kGatheredRun}, 1, {}, {1, 0}};
    for (int i = 0; i < operands_; ++i) {
      const bool is_uniform = i >= first_load_ && panels_.tables[i].column < 0 && !varies(i);
      grid.strides.push_back({0, i != kMask && !is_uniform});
    }
    return grid;
  }

  template <int kWidth = Panels::kNarrowest / sizeof(T)>
  void run_chunks(const Call& shared, const PanelOperands& given, std::vector<Totals>& totals,
                  Index chunk, Index end) const {
    if constexpr (kWidth * sizeof(T) < Panels::kWidest) {
      if (panels_.width > kWidth) return run_chunks<2 * kWidth>(shared, given, totals, chunk, end);
    }
    PanelWorker<T, kWidth> worker(panels_, shared, given, first_load_);
    const Index count = panel_axes_.count, chunks = totals.size();
    const Index length = panels_.dense.sizes.back(), along = ceil_div(length, kWidth);
    std::vector<Index> origins(operands_);
    for (; chunk < end; ++chunk) {
      for (Index panel = count * chunk / chunks; panel < count * (chunk + 1) / chunks; ++panel) {
        std::fill(origins.begin(), origins.end(), 0);
        panel_axes_.locate(panel, origins.data(), 1);
        const Index lanes = std::min<Index>(kWidth, length - panel % along * kWidth);
        worker.run(origins.data(), static_cast<int>(lanes), totals[chunk]);
      }
    }
  }

  Panels panels_;
  int operands_, first_load_;
  Walk walk_;
  Listing listing_;
  Odometer panel_axes_;
};

}  // namespace fastfuzzy
