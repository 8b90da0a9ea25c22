// The binding of fastfuzzy._cpu, and of its twins for wider instruction sets.
#include <map>
#include <string>

#include "cpu/python.h"

namespace fastfuzzy {
namespace {

struct OpSignature {
  Op op;
  std::size_t arguments, parameters;
  Crisp crisp = Crisp::kNone;
};

const std::map<std::string, OpSignature> kOps = {
    {"load", {Op::kLoad, 0, 2}},
    {"constant", {Op::kConstant, 0, 1}},
    {"p", {Op::kP, 0, 0}},
    {"not", {Op::kNot, 1, 0}},
    {"lo", {Op::kLo, 1, 1}},
    {"and", {Op::kAnd, 2, 1}},
    {"or", {Op::kOr, 2, 1}},
    {"pull", {Op::kPull, 2, 2}},
    {"minimum", {Op::kMinimum, 4, 0}},
    {"maximum", {Op::kMaximum, 4, 0}},
    {"residuum", {Op::kResiduum, 3, 1}},
    {"gate", {Op::kGate, 3, 2}},
    {"and_luk", {Op::kAndLuk, 2, 0}},
    {"or_luk", {Op::kOrLuk, 2, 0}},
    {"sum_gate", {Op::kSumGate, 3, 2}},
    {"goguen", {Op::kGoguen, 2, 2}},
    {"goguen_pull", {Op::kGoguenPull, 3, 2}},
    {"sigmoid", {Op::kSigmoid, 1, 1}},
    {"log_sigmoid", {Op::kLogSigmoid, 1, 1}},
    {"log", {Op::kLog, 1, 1}},
    {"log_of_pair", {Op::kLogOfPair, 2, 1}},
    {"exp", {Op::kExp, 1, 0}},
    {"not_exp", {Op::kNotExp, 1, 0}},
    {"log_add", {Op::kLogAdd, 2, 0}},
    {"log_or", {Op::kLogOr, 2, 0}},
    {"log_not", {Op::kLogNot, 1, 0}},
    {"ratio", {Op::kRatio, 2, 0}},
    {"scale", {Op::kMultiply, 2, 0}},
    {"weight", {Op::kWeight, 4, 2}},
    {"power", {Op::kPower, 4, 2}},
    {"log_ratio", {Op::kLogRatio, 2, 1}},
    {"add", {Op::kAdd, 2, 0}},
    {"multiply", {Op::kMultiply, 2, 0}},
    {"divide", {Op::kDivide, 2, 0}},
    {"pow", {Op::kPow, 2, 1}},
    {"select", {Op::kSelect, 3, 0}},
    {"as_float", {Op::kHolds, 1, 0}},
    {"guard", {Op::kGuard, 1, 0}},
    {"read", {Op::kCrisp, 0, 2, Crisp::kRead}},
    {"integer", {Op::kCrisp, 0, 2, Crisp::kInteger}},  // as its high and low 32 bits
    {"as_integer", {Op::kCrisp, 1, 0, Crisp::kAsInteger}},
    {"+", {Op::kCrisp, 2, 0, Crisp::kPlus}},
    {"-", {Op::kCrisp, 2, 0, Crisp::kMinus}},
    {"*", {Op::kCrisp, 2, 0, Crisp::kTimes}},
    {"//", {Op::kCrisp, 2, 0, Crisp::kQuotient}},
    {"%", {Op::kCrisp, 2, 0, Crisp::kRemainder}},
    {"==", {Op::kCrisp, 2, 0, Crisp::kEqual}},
    {"!=", {Op::kCrisp, 2, 0, Crisp::kUnequal}},
    {"<", {Op::kCrisp, 2, 0, Crisp::kLess}},
    {"<=", {Op::kCrisp, 2, 0, Crisp::kAtMost}},
    {"&", {Op::kCrisp, 2, 0, Crisp::kBoth}},
    {"|", {Op::kCrisp, 2, 0, Crisp::kEither}},
    {"~", {Op::kCrisp, 1, 0, Crisp::kOpposite}},
};

const std::map<std::string, Reducer::Kind> kReducers = {
    {"sum", Reducer::kSum},
    {"power mean", Reducer::kPowerMean},
    {"maximum", Reducer::kMaximum},
    {"minimum", Reducer::kMinimum},
    {"exp of the mean", Reducer::kExpOfMean},
    {"log of the sum", Reducer::kLogSum},
};

using PyReducer = std::tuple<std::string, double, double, bool, double>;

Reducer to_reducer(const PyReducer& given) {
  const auto& [kind, eps, offset, complemented, empty] = given;
  return {kReducers.at(kind), eps, offset, complemented, empty};
}

using PyStep = std::tuple<std::string, std::vector<int>, std::vector<double>>;

using PyCounts = std::tuple<int, bool, bool, bool, bool, bool, bool, bool>;

Program to_program(const std::vector<PyStep>& steps, std::vector<int> outputs,
                   const PyReducer& reducer, bool in_double, bool keeps_ties,
                   const std::optional<PyCounts>& counts) {
  Program program{{}, std::move(outputs), to_reducer(reducer), in_double, keeps_ties, {}};
  if (counts) program.counts = std::apply([](auto... each) { return Counts{each...}; }, *counts);
  for (const auto& [name, arguments, parameters] : steps) {
    const auto found = kOps.find(name);
    if (found == kOps.end() || found->second.arguments != arguments.size() ||
        found->second.parameters != parameters.size()) {
      py::set_error(PyExc_NotImplementedError,
                    ("the cpu back end has no op '" + name + "'").c_str());
      throw py::error_already_set();
    }
    program.steps.push_back({found->second.op, arguments, parameters, found->second.crisp});
  }
  return program;
}

// An operand's place among a launch's tensors, its offset there in elements, and its dtype.
using Binding = std::optional<std::tuple<std::size_t, Index, int>>;

// Finds the operands in a launch's tensors.
class Bindings {
 public:
  Bindings(std::vector<Binding> bindings, const Program& program, const Grid& grid,
           bool loads_flags)
      : bindings_(std::move(bindings)) {
    if (bindings_.size() != grid.strides.size()) throw py::value_error("operands do not match");
    const int first_read = program.first_load(), end_of_reads = program.first_float_load();
    for (int operand = kMask + 1; operand < static_cast<int>(bindings_.size()); ++operand) {
      const auto dtype = static_cast<DType>(std::get<2>(bindings_[operand].value()));
      const bool is_read = first_read <= operand && operand < end_of_reads;
      const bool suits = dtype == DType::kBool ? is_read || loads_flags
                         : dtype == DType::kInt64
                             ? is_read
                             : !is_read && (dtype == DType::kFloat64) == program.in_double;
      if (!suits) {
        throw py::value_error("an operand's dtype does not suit the program's arithmetic");
      }
    }
  }

  Operands in(const py::list& tensors) const {
    Operands operands(bindings_.size(), {nullptr, DType::kBool});
    for (std::size_t i = 0; i < bindings_.size(); ++i) {
      if (!bindings_[i]) continue;
      const auto [tensor, offset, code] = *bindings_[i];
      const auto dtype = static_cast<DType>(code);
      operands[i] = {address_of(tensors[tensor]) + offset * size_of(dtype), dtype};
    }
    return operands;
  }

 private:
  std::vector<Binding> bindings_;
};

class Launcher {
 public:
  Launcher(const Program& program, const Grid& grid, std::vector<Binding> bindings,
           py::function thread_count)
      : bindings_(std::move(bindings), program, grid, false),
        thread_count_(std::move(thread_count)),
        elements_(grid.elements()),
        kernel_(prepare(program, grid)) {}

  void launch(const py::list& tensors, double p) const {
    const Operands operands = bindings_.in(tensors);
    const int threads = elements_ > kShortCall ? thread_count_().cast<int>() : 1;
    with_team(threads, elements_, [&](Team& team) { kernel_->run(operands, p, team); });
  }

 private:
  Bindings bindings_;
  py::function thread_count_;
  Index elements_;
  std::unique_ptr<Kernel> kernel_;
};

using PySegments = std::tuple<std::uintptr_t, Index, std::uintptr_t, Index>;

Segments to_segments(const PySegments& given) {
  const auto [columns, tuples, starts, count] = given;
  return {reinterpret_cast<const std::int32_t*>(checked_address(columns)), tuples,
          reinterpret_cast<const Index*>(checked_address(starts)), count};
}

class SparseLauncher {
 public:
  using PyGathers = std::vector<std::vector<std::pair<int, Index>>>;

  SparseLauncher(const Program& program, const Grid& dense, const PyGathers& gathers,
                 std::vector<Index> extents, bool finds_peaks, std::vector<Binding> bindings,
                 py::function thread_count)
      : bindings_(std::move(bindings), program, dense, true),
        thread_count_(std::move(thread_count)),
        points_per_tuple_(dense.elements()) {
    Sweep sweep{dense, {}, std::move(extents), finds_peaks};
    for (const auto& operand : gathers) {
      auto& own = sweep.gathers.emplace_back();
      for (const auto& [column, stride] : operand) own.push_back({column, stride});
    }
    kernel_ = prepare(program, sweep);
  }

  void launch(const py::list& tensors, const PySegments& given, double p) const {
    const Operands operands = bindings_.in(tensors);
    const Segments segments = to_segments(given);
    with_team(thread_count_().cast<int>(), segments.tuples * points_per_tuple_,
              [&](Team& team) { kernel_->run(operands, segments, p, team); });
  }

 private:
  Bindings bindings_;
  py::function thread_count_;
  Index points_per_tuple_;
  std::unique_ptr<SparseKernel> kernel_;
};

class PanelLauncher {
 public:
  using PyTables = std::vector<std::tuple<int, Index, int, int>>;

  PanelLauncher(const Program& program, const Grid& dense, const PyTables& tables, int width,
                int fold, const PyReducer& reducer, std::vector<Binding> bindings, Binding state,
                Index plane_stride, py::function thread_count)
      : bindings_(std::move(bindings), program, dense, true),
        state_(state),
        plane_stride_(plane_stride),
        thread_count_(std::move(thread_count)),
        points_per_tuple_(dense.elements()) {
    Panels panels{dense, {}, width, static_cast<Panels::Fold>(fold), to_reducer(reducer)};
    for (const auto& [column, stride, places, side] : tables) {
      panels.tables.push_back({column, stride, places, side});
    }
    kernel_ = prepare(program, panels);
  }

  // `added` has the numbers of the outputs that keep what they hold.
  void launch(const py::list& tensors, const PySegments& tuples, double p,
              const std::vector<int>& added) const {
    PanelOperands given{bindings_.in(tensors), {}, {}, plane_stride_, to_segments(tuples)};
    given.adds.resize(given.tensors.size());
    for (const int output : added) given.adds.at(kMask + 1 + output) = true;
    if (state_) {
      const auto [tensor, offset, dtype] = *state_;
      given.state = {address_of(tensors[tensor]), static_cast<DType>(dtype)};
    }
    with_team(thread_count_().cast<int>(), given.tuples.tuples * points_per_tuple_,
              [&](Team& team) { kernel_->run(given, p, team); });
  }

 private:
  Bindings bindings_;
  Binding state_;
  Index plane_stride_;
  py::function thread_count_;
  Index points_per_tuple_;
  std::unique_ptr<PanelKernel> kernel_;
};

// The mask and the gradient may be None.
void launch_clauses(const PySegments& segments, int logic, double literal_eps, bool has_falsities,
                    bool of_truths, const PyReducer& reducer, double p, Index groups,
                    bool keeps_clauses, Index rows, int width, int dtype,
                    std::pair<Index, Index> mask_shape, py::handle mask, py::handle table,
                    py::handle state, py::handle results, py::handle gradient, int threads) {
  const Clauses clauses{to_segments(segments),
                        static_cast<Clauses::Logic>(logic),
                        literal_eps,
                        has_falsities,
                        of_truths,
                        to_reducer(reducer),
                        p,
                        groups,
                        keeps_clauses,
                        rows,
                        width,
                        mask_shape.first,
                        mask_shape.second};
  const auto operand = [](py::handle tensor, auto code) {
    return Operand{tensor.is_none() ? nullptr : address_of(tensor), static_cast<DType>(code)};
  };
  const ClauseOperands operands{operand(mask, DType::kBool), operand(table, dtype),
                                operand(state, dtype), operand(results, dtype),
                                operand(gradient, dtype)};
  with_team(threads, rows * clauses.segments.tuples,
            [&](Team& team) { run_clauses(clauses, operands, team); });
}

bool lies_in_unit_range(std::uintptr_t address, int dtype, Index count, int threads) {
  if (!count) return true;
  const Operand values{checked_address(address), static_cast<DType>(dtype)};
  return with_team(threads, count, [&](Team& team) { return in_unit_range(values, count, team); });
}

}  // namespace
}  // namespace fastfuzzy

PYBIND11_MODULE(FF_MODULE, module) {
  using namespace fastfuzzy;
  bind_grid(module);
  py::class_<Program>(module, "Program", py::module_local()).def(py::init(&to_program));
  py::class_<Launcher>(module, "Launcher", py::module_local())
      .def(py::init<const Program&, const Grid&, std::vector<Binding>, py::function>())
      .def("launch", &Launcher::launch);
  py::class_<SparseLauncher>(module, "SparseLauncher", py::module_local())
      .def(py::init<const Program&, const Grid&, const SparseLauncher::PyGathers&,
                    std::vector<Index>, bool, std::vector<Binding>, py::function>())
      .def("launch", &SparseLauncher::launch);
  py::class_<PanelLauncher>(module, "PanelLauncher", py::module_local())
      .def(py::init<const Program&, const Grid&, const PanelLauncher::PyTables&, int, int,
                    const PyReducer&, std::vector<Binding>, Binding, Index, py::function>())
      .def("launch", &PanelLauncher::launch);
  bind_tapes(module);
  module.def("run_clauses", &launch_clauses);
  module.def("in_unit_range", &lies_in_unit_range);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
