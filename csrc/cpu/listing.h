// A program's steps, arranged for one walk: what changes seldom comes first and is not computed
// again, what is the same along a run takes one vector, and negations fold into their readers.
#pragma once

#include <array>

#include "cpu/kernels.h"
#include "cpu/tiles.h"

namespace fastfuzzy {

// Where an instruction finds an argument.
struct Source {
  int step = -1;
  bool negated = false;  // read 1 - the step's value
  bool uniform = false;  // one vector stands for the whole run
};

struct Instruction {
  Op op;
  int step;                       // whose value it computes, or for kEmit delivers
  std::array<Source, 4> sources;  // the unused ones have no step
  std::array<double, 2> parameters;
  int operand;  // that it loads or emits; or that it may compute into, if not negative
  int level;    // the innermost axis of the walk along which it changes, or -1
  bool uniform;
  Index memory = 0;      // where its value goes, in vectors
  Index run_stride = 0;  // of its operand
  bool is_lone = false;  // one loop can do its work and its neighbours', with no buffer between
  Crisp crisp = Crisp::kNone;
};

// Long programs take shorter runs, so that their buffers stay in the first cache.
inline int run_length_for(const Program& program) {
  const auto is_work = [](const Step& step) { return step.arguments.size() > 1; };
  const auto work = std::count_if(program.steps.begin(), program.steps.end(), is_work);
  return work <= 2 ? kMaxRun : work <= 5 ? kMaxRun / 4 : kMaxRun / 8;
}

// How an operand's memory is gone through.
struct Stream {
  Index next_run;  // how far ahead it usually starts, or 0 if it is not worth prefetching
  Index extent;    // from the operand's first element to the end of its last
  bool is_tiled;
};

class Listing {
 public:
  std::vector<Instruction> code;
  Source reduced;  // the argument of a reducer that has a state
  int guard = -1;  // its step
  // The operands of the instructions that are lone, or -1.
  int lone_input = -1, lone_output = -1;
  int short_rows = -1;  // the operand whose rows are a p-mean's whole argument, if they are short
  int steps;
  bool keeps_ties;
  Index vectors = 0;            // of memory for all values
  std::vector<Stream> streams;  // by operand

  Listing(const Program& program, const Walk& walk, int lanes)
      : steps(static_cast<int>(program.steps.size())),
        keeps_ties(program.keeps_ties),
        innermost_(innermost_axis(walk)) {
    translate(program, walk);
    drop_unread();
    for (Instruction& line : code)
      line.run_stride = line.operand < 0 ? 0 : walk.steps[line.operand];
    std::stable_sort(code.begin(), code.end(),
                     [](const auto& a, const auto& b) { return a.level < b.level; });
    const int fewest_lanes = program.steps.front().op == Op::kCrisp ? kLanes<Index> : lanes;
    // The spare cache lines keep the buffers from landing in one cache set.
    assign_memory(ceil_div(std::min<Index>(walk.run, walk.run_axis_size), fewest_lanes) + 4);
    for (int operand = 0; operand < walk.operands; ++operand) {
      const bool is_large = walk.elements > kCachedElements && walk.is_stored(operand);
      const bool is_tiled = walk.tile_depth && walk.stride(innermost_, operand) == 1 &&
                            can_tile(walk.tile_depth, walk.steps[operand], lanes);
      const Index next_run = is_large ? walk.stride(innermost_, operand) : 0;
      streams.push_back({next_run, walk.extent(operand), is_tiled});
    }
    const Reducer::Kind kind = program.reducer.kind;
    if (kind == Reducer::kSum || kind == Reducer::kPowerMean) find_lone_instructions(walk, lanes);
    for (int axis = -1; axis < static_cast<int>(walk.sizes.size()); ++axis) {
      const auto is_current = [axis](const Instruction& line) { return line.level < axis; };
      first_stale_.push_back(std::partition_point(code.begin(), code.end(), is_current) -
                             code.begin());
    }
  }

  // The first instruction to run once the cursor has moved along this axis, or -1 has jumped.
  const Instruction* first_stale(int axis) const { return code.data() + first_stale_[axis + 1]; }

 private:
  static constexpr Index kCachedElements = Index{1} << 18;

  template <class Counts>
  static int innermost_axis(const Walk& walk, Counts counts) {
    int axis = static_cast<int>(walk.sizes.size()) - 1;
    while (axis >= 0 && !(walk.sizes[axis] > 1 && counts(axis))) --axis;
    return axis;
  }
  static int innermost_axis(const Walk& walk) {
    return innermost_axis(walk, [](int) { return true; });
  }

  static bool reads_negated(Op op, std::size_t argument) {
    return op == Op::kPower ? argument == 1 : op == Op::kLogRatio ? argument == 0 : true;
  }

  // An extremum's claims matter only to its gradient.
  static std::size_t arguments_read(const Step& step) {
    return step.op == Op::kMinimum || step.op == Op::kMaximum ? 2 : step.arguments.size();
  }

  void translate(const Program& program, const Walk& walk) {
    std::vector<Source> source_of(steps);
    std::vector<int> level_of(steps);
    std::vector<std::vector<int>> outputs_of(steps);
    for (std::size_t i = 0; i < program.outputs.size() && !program.reducer.has_state(); ++i) {
      outputs_of[program.outputs[i]].push_back(program.first_output() + static_cast<int>(i));
    }

    int next_load = program.first_load();
    for (int number = 0; number < steps; ++number) {
      const Step& step = program.steps[number];
      Instruction line{step.op, number, {}, {}, -1, -1, true};
      std::copy(step.parameters.begin(), step.parameters.end(), line.parameters.begin());
      for (std::size_t i = 0; i < arguments_read(step); ++i) {
        const int argument = step.arguments[i];
        line.sources[i] = source_of[argument];
        if (line.sources[i].negated && !reads_negated(step.op, i)) line.sources[i] = {argument};
        line.level = std::max(line.level, level_of[argument]);
        line.uniform &= line.sources[i].uniform;
      }
      line.crisp = step.crisp;
      if (step.op == Op::kGuard) {
        guard = number, line.level = innermost_, line.uniform = false;
      } else if (step.op == Op::kLoad || step.crisp == Crisp::kRead) {
        line.operand = next_load++;
        line.level =
            innermost_axis(walk, [&](int axis) { return walk.stride(axis, line.operand); });
        line.uniform = walk.steps[line.operand] == 0;
      } else if (!line.uniform && line.level == innermost_ && !outputs_of[number].empty()) {
        if (walk.is_stored(outputs_of[number][0])) line.operand = outputs_of[number][0];
      }
      const Source own{number, false, line.uniform}, first = line.sources[0];
      const bool folds = step.op == Op::kNot && !line.uniform && !first.negated;
      source_of[number] = folds ? Source{first.step, true, false} : own;
      level_of[number] = line.level;
      code.push_back(line);
      for (const int output : outputs_of[number]) {
        code.push_back({Op::kEmit, number, {own}, {}, output, innermost_, false});
      }
    }
    if (program.reducer.has_state()) reduced = source_of[program.outputs[0]];
  }

  // That is, those claims, and the negations that every reader has folded.
  void drop_unread() {
    std::vector<bool> read(steps);
    if (reduced.step >= 0) read[reduced.step] = true;
    if (guard >= 0) read[guard] = true;
    for (auto line = code.rbegin(); line != code.rend(); ++line) {
      if (line->op != Op::kEmit && !read[line->step]) continue;
      for (const Source& source : line->sources) {
        if (source.step >= 0) read[source.step] = true;
      }
    }
    const auto is_unread = [&](const Instruction& line) { return !read[line.step]; };
    code.erase(std::remove_if(code.begin(), code.end(), is_unread), code.end());
  }

  // A lone aggregator's load, or the load, power and output that are all of its gradient's work.
  void find_lone_instructions(const Walk& walk, int lanes) {
    const auto is_inner = [&](const Instruction& line) { return line.level == innermost_; };
    std::vector<Instruction*> inner;
    for (Instruction& line : code) {
      const bool is_for_the_row = line.uniform && !walk.tile_depth;
      if (is_inner(line) && !is_for_the_row) inner.push_back(&line);
    }
    if (inner.empty() || inner.front()->op != Op::kLoad) return;
    const Instruction &load = *inner.front(), &last = *inner.back();
    const bool is_contiguous = walk.steps[load.operand] == 1;
    if (inner.size() == 1 && load.step == reduced.step) {
      const bool is_whole_row = walk.across && walk.depth == walk.tile_depth && code.size() == 1;
      if (is_whole_row && walk.depth >= lanes && streams[load.operand].is_tiled) {
        short_rows = load.operand;
      }
      if (!is_contiguous || walk.across) return;
    } else {
      if (inner.size() != 3 || inner[1]->op != Op::kPower || last.op != Op::kEmit) return;
      const auto [w, u, m, p] = inner[1]->sources;
      if (u.step != load.step || w.step == u.step || m.step == u.step) return;
      if (last.step != inner[1]->step || !walk.is_stored(last.operand)) return;
      const bool along = is_contiguous && walk.steps[last.operand] == 1 && w.uniform && m.uniform;
      // The shortest rows would leave too many lanes idle.
      const bool tiled = streams[load.operand].is_tiled && streams[last.operand].is_tiled &&
                         !w.uniform && !m.uniform && walk.tile_depth > lanes / 4;
      if (!along && !tiled) return;
      lone_output = last.operand;
    }
    lone_input = load.operand;
    for (Instruction* line : inner) line->is_lone = true;
  }

  // A buffer is free again after its last reader, unless a reader runs more often than its writer.
  void assign_memory(Index buffer_vectors) {
    std::vector<const Instruction*> writer(steps), last_reader(steps);
    for (const Instruction& line : code) {
      if (line.op != Op::kEmit) writer[line.step] = &line;
      for (const Source& source : line.sources) {
        if (source.step >= 0) last_reader[source.step] = &line;
      }
    }
    if (reduced.step >= 0) last_reader[reduced.step] = nullptr;
    if (guard >= 0) last_reader[writer[guard]->sources[0].step] = nullptr;

    std::vector<Index> spare;
    vectors = buffer_vectors;  // the interpreter's own scratch comes first
    for (Instruction& line : code) {
      const auto take_memory = [&] {
        if (line.uniform || spare.empty()) {
          line.memory = vectors;
          vectors += line.uniform ? 1 : buffer_vectors;
        } else {
          line.memory = spare.back();
          spare.pop_back();
        }
      };
      // An instruction may overwrite its own source, unless their lanes can differ in width.
      const bool may_overwrite = line.op != Op::kCrisp && line.op != Op::kHolds;
      if (!may_overwrite) take_memory();
      for (const Source& source : line.sources) {
        if (source.step < 0 || source.uniform || last_reader[source.step] != &line) continue;
        if (writer[source.step]->level == line.level) spare.push_back(writer[source.step]->memory);
        last_reader[source.step] = nullptr;
      }
      if (may_overwrite && line.op != Op::kEmit) take_memory();
    }
  }

  int innermost_;
  std::vector<std::ptrdiff_t> first_stale_;
};

}  // namespace fastfuzzy
