#include "cpu/tape.h"

#include <cstring>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "cpu/conditions.h"
#include "cpu/moves.h"

namespace fastfuzzy {
namespace {

constexpr Index kAlignment = 64;

void require(bool holds) {
  if (!holds) throw Misfit{};
}

Index product(const Dims& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Index{1}, std::multiplies<>());
}

struct Place {
  int buffer;
  Index offset;  // in bytes
  DType dtype;

  char* in(const Replay::Buffers& buffers) const {
    return reinterpret_cast<char*>(reinterpret_cast<std::uintptr_t>(buffers[buffer]) + offset);
  }
  std::int64_t* integers(const Replay::Buffers& buffers) const {
    return reinterpret_cast<std::int64_t*>(in(buffers));
  }
  Place after(Index elements) const { return {buffer, offset + elements * size_of(dtype), dtype}; }
};

struct Value : Layout {
  Place place;

  int rank() const { return static_cast<int>(sizes.size()); }
  Index elements() const { return product(sizes); }

  std::vector<int> slowest_first() const {
    std::vector<int> dims(rank());
    std::iota(dims.begin(), dims.end(), 0);
    std::sort(dims.begin(), dims.end(),
              [&](int a, int b) { return std::pair(strides[a], b) > std::pair(strides[b], a); });
    return dims;
  }

  bool is_dense() const {
    Index remaining = elements();
    for (const int dim : slowest_first()) {
      remaining /= sizes[dim];
      if (sizes[dim] > 1 && strides[dim] != remaining) return false;
    }
    return true;
  }

  // With its first dimensions as one, which they must lie as.
  Value with_first_merged(int dims) const {
    const Value row = without_first(dims);
    Index length = 1, step = 0;
    for (int dim = dims - 1; dim >= 0; --dim) {
      if (length == 1) step = strides[dim];
      require(sizes[dim] == 1 || strides[dim] == step * length);
      length *= sizes[dim];
    }
    return {{row.sizes.after(length), row.strides.after(step)}, place};
  }

  Value as_integers() const {
    require(place.buffer >= 0 && place.dtype == DType::kInt64);
    return with_first_merged(rank());
  }

  Value without_first(int dims) const {
    require(dims <= rank());
    return {{{sizes.begin() + dims, sizes.end()}, {strides.begin() + dims, strides.end()}}, place};
  }
};

// As make_grid in fastfuzzy/_backends/grid.py.
Grid make_grid(const Dims& sizes, const std::vector<int>& order,
               const std::optional<std::vector<int>>& along_rows,
               const std::vector<Dims>& operands) {
  struct Axis {
    Index size;
    int dim;  // whose strides it has, or -1
    bool along;
  };
  std::vector<Axis> axes;
  axes.reserve(order.size() + 2);
  for (const int dim : order) {
    if (sizes[dim] == 1) continue;
    Axis axis{sizes[dim], dim,
              along_rows && std::count(along_rows->begin(), along_rows->end(), dim)};
    const auto outer = std::find_if(axes.rbegin(), axes.rend(),
                                    [&](const Axis& other) { return other.along == axis.along; });
    if (outer != axes.rend() && std::all_of(operands.begin(), operands.end(), [&](const auto& by) {
          return by[outer->dim] == axis.size * by[dim];
        })) {
      axis.size *= outer->size;
      axes.erase(std::next(outer).base());
    }
    axes.push_back(axis);
  }
  if (!along_rows && !axes.empty()) axes.back().along = true;
  for (const bool along : {true, false}) {
    if (std::none_of(axes.begin(), axes.end(), [&](const Axis& a) { return a.along == along; })) {
      axes.insert(axes.begin(), {1, -1, along});
    }
  }

  const std::size_t rank = axes.size();
  const std::vector<Index> zeros(rank);
  Grid grid{zeros, 0, {operands.size(), zeros}, std::vector<int>(rank)};
  int place = 0;
  for (const bool along : {false, true}) {
    for (std::size_t number = 0; number < rank; ++number) {
      const Axis& axis = axes[number];
      if (axis.along != along) continue;
      grid.sizes[place] = axis.size;
      for (std::size_t each = 0; each < operands.size() && axis.dim >= 0; ++each) {
        grid.strides[each][place] = operands[each][axis.dim];
      }
      grid.fastest_first[rank - 1 - number] = place++;
      grid.kept += !along;
    }
  }
  return grid;
}

// A launch's latest kernel. Many have one grid whatever the inputs' sizes are.
struct LatestKernel {
  Dims sizes;
  std::vector<Dims> strides;
  std::shared_ptr<const Kernel> kernel;
};

}  // namespace

struct Binder {
  const std::vector<Layout>& inputs;
  const std::vector<double>& p;
  const std::vector<Tape::Slot>* results;
  bool is_live;  // or else only the values are wanted
  std::vector<Value> values = {};
  Replay replay = {};

  Dims sizes_of(const std::vector<Tape::Size>& sizes) const {
    Dims found(sizes.size());
    std::transform(sizes.begin(), sizes.end(), found.begin(), [&](const Tape::Size& size) {
      const auto& [slot, number] = size;
      return slot ? values.at(*slot).sizes[number] : number;
    });
    return found;
  }

  template <class Action>
  void act(Index points, Action action) {
    replay.points += points;
    replay.actions.push_back(std::move(action));
  }
};

bool Replay::run(const Buffers& buffers, Team& team) const {
  return std::all_of(actions.begin(), actions.end(),
                     [&](const auto& action) { return action(buffers, team); });
}

Tape::Slot Tape::add_value(Command command) {
  commands_.push_back(std::move(command));
  return values_++;
}

Tape::Slot Tape::input(int dtype) {
  return add_value([=](Binder& b) {
    const Layout& layout = b.inputs.at(b.replay.inputs);
    require(product(layout.sizes) > 0 && layout.sizes.size() == layout.strides.size());
    b.values.push_back({layout, {Replay::kFirstInput + b.replay.inputs++, 0, DType(dtype)}});
  });
}

Tape::Slot Tape::constant(std::uintptr_t address, int dtype, const std::vector<Index>& sizes) {
  if (sizes.size() > 1) throw std::invalid_argument("a constant is a scalar or a vector");
  const Value value{{Dims(sizes.data(), sizes.data() + sizes.size()), Dims(sizes.size(), 1)},
                    {Replay::kAbsolute, static_cast<Index>(address), DType(dtype)}};
  return add_value([=](Binder& b) { b.values.push_back(value); });
}

Tape::Slot Tape::allocate(int dtype, std::vector<Size> sizes, std::vector<int> fastest_first) {
  return add_value([=, slot = values_](Binder& b) {
    Value value{{b.sizes_of(sizes), Dims(sizes.size())}, {}};
    Index elements = 1;
    for (const int dim : fastest_first) {
      value.strides[dim] = elements;
      elements *= value.sizes[dim];
    }
    const auto result = std::find(b.results->begin(), b.results->end(), slot);
    if (result == b.results->end()) {
      const int arena = b.is_live ? Replay::kArena : Replay::kKeptArena;
      value.place = {arena, b.replay.arena_bytes, DType(dtype)};
      b.replay.arena_bytes += ceil_div(elements * size_of(DType(dtype)), kAlignment) * kAlignment;
    } else if (b.is_live) {
      const int number = static_cast<int>(result - b.results->begin());
      value.place = {Replay::kFirstInput + static_cast<int>(b.inputs.size()) + number, 0,
                     DType(dtype)};
      b.replay.results[number] = {value, DType(dtype)};
    } else {
      value.place.buffer = -1;  // the user has it, and may have changed it
    }
    b.values.push_back(std::move(value));
  });
}

Tape::Slot Tape::view(Slot of, std::vector<Cut> window, std::vector<Size> sizes) {
  return add_value([=](Binder& b) {
    const Value& whole = b.values.at(of);
    require(whole.sizes.size() == window.size());
    Value value{{b.sizes_of(sizes), Dims(sizes.size())}, whole.place};
    for (int dim = 0; dim < whole.rank(); ++dim) {
      const auto [target, first, step, is_whole] = window[dim];
      const Index length = target ? value.sizes[*target] : 1;
      require(first >= 0 && step > 0 && first + step * (length - 1) < whole.sizes[dim]);
      require(!target || !is_whole || length == whole.sizes[dim]);
      value.place = value.place.after(first * whole.strides[dim]);
      if (target) value.strides[*target] += step * whole.strides[dim];
    }
    b.values.push_back(std::move(value));
  });
}

void Tape::launch(Program program, std::vector<Size> sizes, std::vector<int> order,
                  std::optional<std::vector<int>> along_rows,
                  std::vector<std::optional<Access>> operands, std::optional<int> p) {
  commands_.push_back([=, latest = std::make_shared<LatestKernel>()](Binder& b) {
    if (!b.is_live) return;
    const Dims grid = b.sizes_of(sizes);
    std::vector<Dims> strides(operands.size(), Dims(grid.size()));
    std::vector<Place> places(operands.size(), {Replay::kAbsolute, 0, DType::kBool});
    for (std::size_t number = 0; number < operands.size(); ++number) {
      if (!operands[number]) continue;
      const auto& [slot, axes, plane] = *operands[number];
      const Value& value = b.values.at(slot);
      const int first = plane.has_value();
      require(value.place.buffer >= 0 && value.sizes.size() == first + axes.size());
      places[number] = plane ? value.place.after(*plane * value.strides[0]) : value.place;
      for (int dim = first; dim < value.rank(); ++dim) {
        if (value.sizes[dim] == 1) continue;
        const std::optional<int> axis = axes[dim - first];
        require(axis && value.sizes[dim] == grid[*axis]);
        strides[number][*axis] = value.strides[dim];
      }
    }
    if (!latest->kernel || latest->sizes != grid || latest->strides != strides) {
      latest->kernel = prepare(program, make_grid(grid, order, along_rows, strides));
      latest->sizes = grid, latest->strides = std::move(strides);
    }
    const Index points = product(grid);
    b.act(points, [kernel = latest->kernel, places = std::move(places), p = p ? b.p.at(*p) : 1.0,
                   points](const Replay::Buffers& buffers, Team& team) {
      Operands found(places.size());
      std::transform(places.begin(), places.end(), found.begin(),
                     [&](const Place& place) { return Operand{place.in(buffers), place.dtype}; });
      Team alone(1, [] { return false; });
      kernel->run(found, p, points > kShortCall ? team : alone);
      return true;
    });
  });
}

void Tape::move(Slot target, Slot source, bool adds, std::vector<Slot> indices) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    const Value &to = b.values.at(target), &from = b.values.at(source);
    const Value& table = adds ? to : from;
    const int indexed = static_cast<int>(indices.size());
    const int listed = indexed ? b.values.at(indices[0]).rank() : 0;
    const Value list = (adds ? from : to).with_first_merged(listed);
    const Value table_row = table.without_first(indexed), list_row = list.without_first(1);
    const Value &to_row = adds ? table_row : list_row, &from_row = adds ? list_row : table_row;
    require(from.place.buffer >= 0 && to_row.sizes == from_row.sizes);

    struct Column {
      Place place;
      Index step, last, stride;  // the last two are the table's
    };
    std::vector<Column> columns;
    for (int dim = 0; dim < indexed; ++dim) {
      const Value index = b.values.at(indices[dim]).as_integers();
      require(index.sizes[0] == list.sizes[0]);
      columns.push_back({index.place, index.strides[0], table.sizes[dim] - 1, table.strides[dim]});
    }
    b.act(list.elements(),
          [grid = make_grid(to_row.sizes, to_row.slowest_first(), std::nullopt,
                            {to_row.strides, from_row.strides}),
           mover = mover_for(to.place.dtype, from.place.dtype, adds), to = to.place,
           from = from.place, columns = std::move(columns), rows = list.sizes[0],
           step = list.strides[0], adds](const Replay::Buffers& buffers, Team&) {
            for (Index row = 0; row < rows; ++row) {
              Index in_table = 0;
              for (const Column& column : columns) {
                const Index index = column.place.integers(buffers)[row * column.step];
                in_table += std::clamp<Index>(index, 0, column.last) * column.stride;
              }
              mover(grid, 0, to.after(adds ? in_table : row * step).in(buffers),
                    from.after(adds ? row * step : in_table).in(buffers));
            }
            return true;
          });
  });
}

void Tape::zero(Slot target) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    const Value& value = b.values.at(target);
    require(value.is_dense());
    b.act(0, [place = value.place, count = value.elements()](const auto& buffers, Team&) {
      std::memset(place.in(buffers), 0, count * size_of(place.dtype));
      return true;
    });
  });
}

void Tape::count(Slot target) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    const Value& value = b.values.at(target);
    require(value.is_dense() && value.place.dtype == DType::kInt64);
    b.act(0, [place = value.place, count = value.elements()](const auto& buffers, Team&) {
      std::iota(place.integers(buffers), place.integers(buffers) + count, std::int64_t{0});
      return true;
    });
  });
}

void Tape::length(Slot target, Slot extent) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    b.act(0, [place = b.values.at(target).as_integers().place,
              length = b.values.at(extent).sizes[0]](const auto& buffers, Team&) {
      *place.integers(buffers) = length;
      return true;
    });
  });
}

void Tape::arithmetic(Slot target, const std::string& symbol, Slot left, Slot right) {
  static const std::map<std::string, Crisp> ops{{"+", Crisp::kPlus},
                                                {"-", Crisp::kMinus},
                                                {"*", Crisp::kTimes},
                                                {"//", Crisp::kQuotient},
                                                {"%", Crisp::kRemainder}};
  commands_.push_back([=, op = ops.at(symbol)](Binder& b) {
    if (!b.is_live) return;
    const Value out = b.values.at(target).as_integers(), x = b.values.at(left).as_integers(),
                y = b.values.at(right).as_integers();
    const Index count = out.sizes[0];
    for (const Value* each : {&out, &x, &y}) {
      require(each->sizes[0] == count && (count == 1 || each->strides[0] == 1));
    }
    require(count <= std::numeric_limits<int>::max());
    b.act(count, [=](const auto& buffers, Team&) {
      compute_crisp(op, {x.place.in(buffers), false}, {y.place.in(buffers), false},
                    static_cast<int>(count), out.place.in(buffers));
      return true;
    });
  });
}

void Tape::mark(Slot mask, Slot tuples) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    const Value &flags = b.values.at(mask), &columns = b.values.at(tuples);
    require(flags.place.dtype == DType::kBool && columns.place.dtype == DType::kInt32);
    require(columns.rank() == 2 && columns.sizes[0] == flags.rank());
    b.act(columns.sizes[1], [flags, columns](const auto& buffers, Team&) {
      char* marks = flags.place.in(buffers);
      const auto* numbers = reinterpret_cast<const std::int32_t*>(columns.place.in(buffers));
      for (Index tuple = 0; tuple < columns.sizes[1]; ++tuple) {
        Index offset = 0;
        for (int dim = 0; dim < flags.rank(); ++dim) {
          const Index index = numbers[dim * columns.strides[0] + tuple * columns.strides[1]];
          if (index < 0 || index >= flags.sizes[dim]) {
            throw std::runtime_error("a relation's tuples do not fit the sizes of its variables");
          }
          offset += index * flags.strides[dim];
        }
        marks[offset] = true;
      }
      return true;
    });
  });
}

void Tape::verify(Slot values) {
  commands_.push_back([=](Binder& b) {
    if (!b.is_live) return;
    const Value& value = b.values.at(values);
    require(value.is_dense());
    b.act(value.elements(),
          [place = value.place, count = value.elements()](const auto& buffers, Team& team) {
            return in_unit_range({place.in(buffers), place.dtype}, count, team);
          });
  });
}

void Tape::deliver(const std::vector<Slot>& results) { results_ = results; }

Tape Tape::sequel() const {
  Tape next = *this;
  next.earlier_commands_ = commands_.size();
  next.earlier_results_ = std::exchange(next.results_, {});
  return next;
}

std::optional<Replay> Tape::bind(const std::vector<Layout>& inputs,
                                 const std::vector<double>& p) const {
  Binder binder{inputs, p, &earlier_results_, false};
  binder.values.reserve(values_);
  binder.replay.actions.reserve(commands_.size() - earlier_commands_);
  binder.replay.results.resize(results_.size());
  try {
    for (std::size_t number = 0; number < commands_.size(); ++number) {
      if (number == earlier_commands_) {
        binder.results = &results_, binder.is_live = true;
        binder.replay.arena_bytes = 0;
      }
      commands_[number](binder);
    }
  } catch (const Misfit&) {
    return std::nullopt;
  }
  return std::move(binder.replay);
}

}  // namespace fastfuzzy
