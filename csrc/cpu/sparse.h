// A program on a list of tuples. Each run's inputs are gathered into buffers, the interpreter works
// on those, and its outputs are reduced segment by segment.
//
// Vectors go along one dense axis. A *line* is a stretch of that axis at one tuple, and at one
// point of the other axes that are reduced. The other kept axes make *panels*, which do not
// interact.
#pragma once

#include <numeric>

#include "cpu/interpreter.h"

namespace fastfuzzy {

constexpr int kGatheredRun = 512;

// Some axes, counted through by one number.
class Odometer {
 public:
  Index count = 1;

  void add_axis(Index size, std::vector<Index> strides) {
    count *= size;
    if (size > 1) axes_.push_back({size, std::move(strides)});
  }

  // Adds each operand's offset to `offsets[operand * pitch]`.
  void locate(Index number, Index* offsets, Index pitch) const {
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); number /= axis->size, ++axis) {
      const Index digit = number % axis->size;
      for (std::size_t i = 0; i < axis->strides.size(); ++i) {
        offsets[i * pitch] += digit * axis->strides[i];
      }
    }
  }

 private:
  struct Axis {
    Index size;
    std::vector<Index> strides;  // by operand
  };
  std::vector<Axis> axes_;
};

struct Lines {
  int operands, axis;
  bool is_kept;  // otherwise a line is reduced to one value
  Index axis_size, per_axis;
  int width, per_run;
  std::vector<Index> steps;    // by operand
  Odometer panels, per_tuple;  // the last axis of one of them counts the lines along the axis

  explicit Lines(const Grid& grid)
      : operands(static_cast<int>(grid.strides.size())),
        axis(grid.fastest_first[0]),
        is_kept(axis < grid.kept),
        axis_size(grid.sizes[axis]),
        per_axis(ceil_div(axis_size, kGatheredRun)),
        width(static_cast<int>(ceil_div(axis_size, per_axis))),
        // Sums down the lines are kept short, because equal terms all round the same way.
        per_run(per_axis > 1 ? 1 : std::min(kGatheredRun / width, is_kept ? 48 : kGatheredRun)) {
    const auto strides_along = [&](int along, Index factor) {
      std::vector<Index> found;
      for (const auto& operand : grid.strides) found.push_back(operand[along] * factor);
      return found;
    };
    for (int other = 0; other < grid.rank(); ++other) {
      if (other == axis) continue;
      (other < grid.kept ? panels : per_tuple).add_axis(grid.sizes[other], strides_along(other, 1));
    }
    (is_kept ? panels : per_tuple).add_axis(per_axis, strides_along(axis, width));
    steps = strides_along(axis, 1);
  }

  // The last one along the axis may be shorter.
  int width_at(Index panel, Index line) const {
    if (per_axis == 1) return width;
    return static_cast<int>(
        std::min<Index>(width, axis_size - (is_kept ? panel : line) % per_axis * width));
  }
};

// A segment's totals so far: for each output, one for each kept lane.
struct Partial {
  Index segment;
  std::vector<double> totals;
};

template <class T>
class SweepKernel : public SparseKernel {
  using V = Vec<T>;

 public:
  SweepKernel(const Program& program, const Sweep& sweep)
      : sweep_(sweep),
        lines_(sweep.dense),
        first_load_(program.first_load()),
        first_float_load_(program.first_float_load()),
        walk_(grid_of_buffers()),
        listing_(program, walk_, kLanes<T>) {}

  void run(const Operands& operands, const Segments& segments, double p,
           Team& team) const override {
    const Index lines = segments.tuples * lines_.per_tuple.count, panels = lines_.panels.count;
    // The chunks do not depend on the thread count, so neither do the bits of a result.
    const Index chunks =
        std::clamp<Index>(lines * lines_.width / kElementsPerThread, 1, ceil_div(256, panels));
    const Index chunk = ceil_div(lines, chunks);
    std::vector<std::vector<Partial>> cut(chunks > 1 ? panels * chunks : 0);
    parallel_ranges(
        panels * chunks, panels * lines * lines_.width, team, [&](Index task, Index end) {
          Worker worker(*this, operands, segments, p, team);
          for (; task < end; ++task) {
            const Index first = std::min(lines, task % chunks * chunk);
            auto partials = worker.sweep(task / chunks, first, std::min(lines, first + chunk));
            if (chunks > 1) cut[task] = std::move(partials);
          }
        });
    for (Index panel = 0; panel < panels && chunks > 1; ++panel) {
      deliver_cut_segments(operands, segments, panel, &cut[panel * chunks], chunks);
    }
  }

 private:
  static constexpr int kFirstOutput = kMask + 1;

  int kept_lanes() const { return lines_.is_kept ? padded<T>(lines_.width) : 1; }
  double neutral() const { return sweep_.finds_peaks ? kNoPeak : 0; }

  double combined(double a, double b) const { return sweep_.finds_peaks ? larger(a, b) : a + b; }

  bool is_uniform(int operand) const {
    const auto& strides = sweep_.dense.strides[operand];
    const bool varies = std::any_of(strides.begin(), strides.end(), [](Index s) { return s != 0; });
    return operand == kMask ||
           (operand >= first_load_ && !varies && sweep_.gathers[operand].empty());
  }

  Grid grid_of_buffers() const {
    Grid grid{{1, padded<T>(lines_.per_run * lines_.width)}, 1, {}, {1, 0}};
    for (int i = 0; i < lines_.operands; ++i) grid.strides.push_back({0, is_uniform(i) ? 0 : 1});
    return grid;
  }

  std::vector<Index> offsets_of(Index panel) const {
    std::vector<Index> offsets(lines_.operands);
    lines_.panels.locate(panel, offsets.data(), 1);
    return offsets;
  }

  FF_INLINE void deliver(const Operands& operands, const Segments& segments, const Index* origins,
                         int lanes, Index segment, const double* totals) const {
    for (int output = kFirstOutput; output < first_load_; ++output, totals += kept_lanes()) {
      Index offset = origins[output];
      for (const auto [column, stride] : sweep_.gathers[output]) {
        offset += segments.column(column)[segments.starts[segment]] * stride;
      }
      with_storage<T>(operands[output], [&, step = lines_.steps[output]](auto* data) {
        using Stored = std::remove_pointer_t<decltype(data)>;
        Stored* target = data + offset;
        if (step == 1) {
          for (int i = 0; i < lanes; ++i) target[i] = Stored(T(totals[i]));
        } else {
          for (int i = 0; i < lanes; ++i) target[i * step] = Stored(T(totals[i]));
        }
      });
    }
  }

  void deliver_cut_segments(const Operands& operands, const Segments& segments, Index panel,
                            std::vector<Partial>* by_chunk, Index chunks) const {
    std::vector<Partial> merged;
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      for (Partial& part : by_chunk[chunk]) {
        if (merged.empty() || merged.back().segment != part.segment) {
          merged.push_back(std::move(part));
          continue;
        }
        std::vector<double>& totals = merged.back().totals;
        for (std::size_t i = 0; i < totals.size(); ++i)
          totals[i] = combined(totals[i], part.totals[i]);
      }
    }
    const int lanes = lines_.is_kept ? lines_.width_at(panel, 0) : 1;
    for (const auto& [segment, totals] : merged) {
      deliver(operands, segments, offsets_of(panel).data(), lanes, segment, totals.data());
    }
  }

  class Worker {
   public:
    Worker(const SweepKernel& kernel, const Operands& tensors, const Segments& segments, double p,
           Team& team)
        : kernel_(kernel),
          lines_(kernel.lines_),
          tensors_(tensors),
          segments_(segments),
          memory_(new V[lines_.operands * kPitch / kLanes<T>]()),
          integers_((kernel.first_float_load_ - kernel.first_load_) * kPitch),
          buffers_(buffers()),
          call_{kernel.walk_, kernel.listing_, buffers_, p, team},
          interpreter_(call_),
          cursor_(kernel.walk_),
          tuple_of_(lines_.per_run),
          offsets_(lines_.operands * lines_.per_run),
          totals_((kernel.first_load_ - kFirstOutput) * kernel.kept_lanes()) {
      cursor_.seek(0);
      for (int load = kernel.first_load_; load < lines_.operands; ++load) {
        if (kernel.is_uniform(load)) copy_lines(load, 1, 1, 0, [](int) { return Index{0}; });
      }
    }

    // Delivers the segments that lie within these lines, and returns the parts of the others.
    FF_FLATTEN std::vector<Partial> sweep(Index panel, Index first, Index end) {
      const Index per_tuple = lines_.per_tuple.count, *starts = segments_.starts;
      const std::vector<Index> origins = kernel_.offsets_of(panel);
      Index segment =
          std::upper_bound(starts, starts + segments_.count, first / per_tuple) - starts - 1;
      std::vector<Partial> partials;
      std::fill(totals_.begin(), totals_.end(), kernel_.neutral());
      for (Index line = first; line < end;) {
        const int count = static_cast<int>(std::min<Index>(lines_.per_run, end - line));
        const int width = lines_.width_at(panel, line);
        gather(origins.data(), line, count, width);
        interpreter_.emit_run(cursor_);
        for (int done = 0; done < count;) {
          const Index segment_end = starts[segment + 1] * per_tuple;
          const int taken = static_cast<int>(std::min<Index>(count - done, segment_end - line));
          reduce(done, taken, width);
          done += taken, line += taken;
          if (line != segment_end && line != end) break;
          if (line == segment_end && starts[segment] * per_tuple >= first) {
            kernel_.deliver(tensors_, segments_, origins.data(), lines_.is_kept ? width : 1,
                            segment, totals_.data());
          } else {
            partials.push_back({segment, totals_});
          }
          std::fill(totals_.begin(), totals_.end(), kernel_.neutral());
          ++segment;
        }
      }
      return partials;
    }

   private:
    // A line is moved in whole vectors, which spill into the next line or this margin.
    static constexpr int kPitch = kGatheredRun + 2 * kLanes<T>;

    T* buffer(int operand) const { return reinterpret_cast<T*>(memory_.get()) + operand * kPitch; }

    Operands buffers() {
      Operands found{{nullptr, DType::kBool}};
      const DType dtype = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
      for (int operand = kFirstOutput; operand < lines_.operands; ++operand)
        found.push_back({buffer(operand), dtype});
      for (int read = kernel_.first_load_; read < kernel_.first_float_load_; ++read)
        found[read] = {&integers_[(read - kernel_.first_load_) * kPitch], tensors_[read].dtype};
      return found;
    }

    FF_INLINE void gather(const Index* origins, Index first, int count, int width) {
      const bool is_one_per_tuple = lines_.per_tuple.count == 1;
      if (!is_one_per_tuple) locate_lines(first, count);
      for (int load = kernel_.first_load_; load < lines_.operands; ++load) {
        if (!kernel_.walk_.steps[load]) continue;
        const auto& gathers = kernel_.sweep_.gathers[load];
        if (is_one_per_tuple && gathers.size() == 1) {
          const std::int32_t* column = segments_.column(gathers[0].column) + first;
          const bool looks_ahead =
              kernel_.sweep_.extents[load] > kCachedTable && first + 2 * count <= segments_.tuples;
          copy_lines(load, count, width, looks_ahead ? count : 0,
                     [column, origin = origins[load], stride = gathers[0].stride](int line) {
                       return origin + column[line] * stride;
                     });
          continue;
        }
        Index* offsets = &offsets_[load * lines_.per_run];
        for (int i = 0; i < count; ++i)
          offsets[i] = origins[load] + (is_one_per_tuple ? 0 : offsets[i]);
        for (const auto [number, stride] : gathers) {
          const std::int32_t* column = segments_.column(number);
          for (int i = 0; i < count; ++i)
            offsets[i] += column[is_one_per_tuple ? first + i : tuple_of_[i]] * stride;
        }
        copy_lines(load, count, width, 0, [offsets](int line) { return offsets[line]; });
      }
    }

    // Each line's tuple, and each operand's offset within that.
    FF_INLINE void locate_lines(Index first, int count) {
      std::fill(offsets_.begin(), offsets_.end(), 0);
      for (int i = 0; i < count; ++i) {
        tuple_of_[i] = (first + i) / lines_.per_tuple.count;
        lines_.per_tuple.locate((first + i) % lines_.per_tuple.count, &offsets_[i], lines_.per_run);
      }
    }

    // It prefetches so many lines ahead.
    template <class Offset>
    FF_FLATTEN FF_NOINLINE void copy_lines(int load, int count, int width, int ahead,
                                           Offset offset_of) const {
      T* const target = buffer(load);
      const Index step = lines_.steps[load],
                  last_safe = kernel_.sweep_.extents[load] - padded<T>(width);
      const auto each_line = [=](const auto* data, auto copy) {
        for (int line = 0; line < count; ++line) {
          if (ahead) prefetch(reinterpret_cast<std::uintptr_t>(data + offset_of(line + ahead)));
          copy(data, offset_of(line), target + line * width);
        }
      };
      const auto one_by_one = [=](const auto* data, Index offset, T* place) {
        for (int i = 0; i < width; ++i) place[i] = T(data[offset + i * step]);
      };
      if (load < kernel_.first_float_load_) {
        const auto unconverted = [&](auto* place) {
          const auto* data = static_cast<decltype(place)>(tensors_[load].data);
          if (width == 1) {
            for (int line = 0; line < count; ++line) place[line] = data[offset_of(line)];
            return;
          }
          for (int line = 0; line < count; ++line, place += width) {
            const auto* source = data + offset_of(line);
            for (int i = 0; i < width; ++i) place[i] = source[i * step];
          }
        };
        const Operand& gathered = buffers_[load];
        if (gathered.dtype == DType::kInt64) return unconverted(static_cast<Index*>(gathered.data));
        return unconverted(static_cast<std::uint8_t*>(gathered.data));
      }
      if (tensors_[load].dtype == DType::kBool) {
        return each_line(static_cast<const std::uint8_t*>(tensors_[load].data), one_by_one);
      }
      with_storage<T>(tensors_[load], [&](const auto* table) {
        if (width == 1) {
          each_line(table,
                    [](const auto* data, Index offset, T* place) { *place = T(data[offset]); });
        } else if (step == 0) {
          each_line(table, [=](const auto* data, Index offset, T* place) {
            for (int i = 0; i < width; i += kLanes<T>) store(place + i, splat<V>(T(data[offset])));
          });
        } else if (step != 1) {
          each_line(table, one_by_one);
        } else if (width <= kLanes<T>) {
          each_line(table, [=](const auto* data, Index offset, T* place) {
            offset <= last_safe ? store(place, load_as<T>(data + offset))
                                : one_by_one(data, offset, place);
          });
        } else {
          each_line(table, [=](const auto* data, Index offset, T* place) {
            if (offset > last_safe) return one_by_one(data, offset, place);
            map_vectors(place, width,
                        [source = data + offset](int i) { return load_as<T>(source + i); });
          });
        }
      });
    }

    FF_INLINE void reduce(int first, int count, int width) {
      double* totals = totals_.data();
      for (int output = kFirstOutput; output < kernel_.first_load_; ++output) {
        const T* values = buffer(output) + first * width;
        if (lines_.is_kept && kernel_.sweep_.finds_peaks) {
          fold_lines(values, count, width, totals, [](auto a, auto b) { return larger(a, b); });
        } else if (lines_.is_kept) {
          fold_lines(values, count, width, totals, [](auto a, auto b) { return a + b; });
        } else if (kernel_.sweep_.finds_peaks) {
          *totals = std::accumulate(values, values + count * width, T(*totals), larger<T>);
        } else {
          add_run(values, count * width, totals, 0);
        }
        totals += kernel_.kept_lanes();
      }
    }

    template <class Combine>
    static FF_INLINE void fold_lines(const T* values, int count, int width,
                                     double* __restrict totals, Combine combine) {
      for (int i = 0; i < width; i += kLanes<T>) {
        V total = load(values + i);
        for (int line = 1; line < count; ++line)
          total = combine(total, load(values + line * width + i));
        typename VectorOf<T, kLanes<double>>::type parts[kLanes<T> / kLanes<double>];
        std::memcpy(parts, &total, sizeof total);
        for (const auto& part : parts) {
          store(totals, combine(load(totals), __builtin_convertvector(part, Vec<double>)));
          totals += kLanes<double>;
        }
      }
    }

    const SweepKernel& kernel_;
    const Lines& lines_;
    const Operands& tensors_;
    const Segments& segments_;
    std::unique_ptr<V[]> memory_;
    std::vector<Index> integers_;  // the buffers of what conditions read
    Operands buffers_;
    Call call_;
    Interpreter<T> interpreter_;
    Cursor cursor_;
    std::vector<Index> tuple_of_, offsets_;  // [line], and [operand][line]
    std::vector<double> totals_;
  };

  static constexpr Index kCachedTable = 1 << 17;

  Sweep sweep_;
  Lines lines_;
  int first_load_, first_float_load_;
  Walk walk_;
  Listing listing_;
};

}  // namespace fastfuzzy
