// Tapes for Python. A replay allocates its results through the first tensor that it is given.
#include <memory>

#include "cpu/python.h"

namespace fastfuzzy {
namespace {

py::tuple tuple_of(const Dims& numbers) {
  py::tuple found(numbers.size());
  for (std::size_t place = 0; place < numbers.size(); ++place) found[place] = numbers[place];
  return found;
}

Dims indices_of(py::handle numbers) {
  const auto tuple = py::reinterpret_borrow<py::tuple>(numbers);
  Dims found(tuple.size());
  for (std::size_t place = 0; place < found.size(); ++place)
    found[place] = tuple[place].cast<Index>();
  return found;
}

// The arguments of `new_empty_strided`.
class Allocation {
 public:
  Allocation(const Layout& layout, py::object dtype)
      : sizes_(tuple_of(layout.sizes)),
        strides_(tuple_of(layout.strides)),
        dtype_(std::move(dtype)) {}

  py::object beside(py::handle tensor) const {
    static PyObject* const name = PyUnicode_InternFromString("new_empty_strided");
    static PyObject* const keywords = Py_BuildValue("(N)", PyUnicode_InternFromString("dtype"));
    PyObject* arguments[] = {tensor.ptr(), sizes_.ptr(), strides_.ptr(), dtype_.ptr()};
    PyObject* made = PyObject_VectorcallMethod(name, arguments, 3, keywords);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }

 private:
  py::object sizes_, strides_, dtype_;
};

class BoundTape {
 public:
  // `dtypes` are torch's, in the order of DType, and then that of an arena's bytes.
  BoundTape(Replay replay, const py::tuple& dtypes, py::function thread_count, bool keeps_arena)
      : replay_(std::move(replay)), thread_count_(std::move(thread_count)) {
    for (const auto& [layout, dtype] : replay_.results) {
      allocations_.emplace_back(layout, dtypes[static_cast<int>(dtype)]);
    }
    if (keeps_arena) {
      const Layout bytes{Dims(1, std::max<Index>(replay_.arena_bytes, 1)), Dims(1, 1)};
      allocations_.emplace_back(bytes, dtypes[dtypes.size() - 1]);
    }
  }

  // The results, and then the arena if it is kept. None if a value lies outside [0, 1].
  py::object run(const py::tuple& inputs, py::handle kept_arena) const {
    if (inputs.size() != std::size_t(replay_.inputs)) throw py::value_error("inputs do not match");
    Replay::Buffers buffers(Replay::kFirstInput);
    buffers.reserve(Replay::kFirstInput + inputs.size() + allocations_.size());
    if (!kept_arena.is_none()) buffers[Replay::kKeptArena] = address_of(kept_arena);
    for (const py::handle tensor : inputs) buffers.push_back(address_of(tensor));
    py::tuple made(allocations_.size());
    for (std::size_t number = 0; number < allocations_.size(); ++number) {
      const py::object tensor = allocations_[number].beside(inputs[0]);
      made[number] = tensor;
      buffers.push_back(address_of(tensor));
    }
    std::unique_ptr<CacheLine[]> scratch;
    if (allocations_.size() > replay_.results.size()) {
      buffers[Replay::kArena] = buffers.back();
    } else if (replay_.arena_bytes) {
      scratch.reset(new CacheLine[ceil_div(replay_.arena_bytes, sizeof(CacheLine))]);
      buffers[Replay::kArena] = scratch[0].bytes;
    }
    const int threads = replay_.points > kShortCall ? thread_count_().cast<int>() : 1;
    const auto work = [&](Team& team) { return replay_.run(buffers, team); };
    return with_team(threads, replay_.points, work) ? py::object(made) : py::none();
  }

 private:
  struct alignas(64) CacheLine {
    char bytes[64];
  };

  Replay replay_;
  py::function thread_count_;
  std::vector<Allocation> allocations_;
};

// Each entry of the signature starts with a tensor's sizes and strides.
std::optional<BoundTape> bound(const Tape& tape, const py::tuple& signature,
                               const std::vector<double>& p, bool keeps_arena,
                               const py::tuple& dtypes, py::function thread_count) {
  std::vector<Layout> layouts;
  for (const py::handle entry : signature) {
    const auto fields = entry.cast<py::tuple>();
    layouts.push_back(
        {indices_of(fields[0].cast<py::tuple>()), indices_of(fields[1].cast<py::tuple>())});
  }
  std::optional<Replay> replay = tape.bind(layouts, p);
  if (!replay) return std::nullopt;
  return BoundTape(std::move(*replay), dtypes, std::move(thread_count), keeps_arena);
}

}  // namespace

void bind_tapes(py::module_& module) {
  py::class_<BoundTape>(module, "Replay", py::module_local()).def("run", &BoundTape::run);
  py::class_<Tape>(module, "Tape", py::module_local())
      .def(py::init<>())
      .def("input", &Tape::input)
      .def("constant", &Tape::constant)
      .def("allocate", &Tape::allocate)
      .def("view", &Tape::view)
      .def("launch", &Tape::launch)
      .def("move", &Tape::move)
      .def("zero", &Tape::zero)
      .def("count", &Tape::count)
      .def("length", &Tape::length)
      .def("arithmetic", &Tape::arithmetic)
      .def("mark", &Tape::mark)
      .def("verify", &Tape::verify)
      .def("deliver", &Tape::deliver)
      .def("sequel", &Tape::sequel)
      .def("bind", &bound);
}

}  // namespace fastfuzzy
