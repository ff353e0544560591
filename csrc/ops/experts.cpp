// A mixture of experts. Each expert's weights are read once, for all the rows sent to it.
//
// Experts run in waves, as many at once as have their rows fit the caches. A short pass is one wave
// of two jobs, however many experts it has: the gates with the ups, and then the downs.
//
// A product's row never depends on the rows beside it, and a row's experts are added in the order
// of their numbers, so the result is the same in any batch.
#include <algorithm>
#include <span>
#include <utility>

#include "core/check.h"
#include "ops/products.h"
#include "ops/routing.h"

namespace forerun {
namespace {

constexpr size_t kWaveBytesPerThread = 512 << 10;

struct PlannedExpert {
  std::optional<PlannedLinear> gate;
  PlannedLinear up;
  PlannedLinear down;
  bool gate_has_own_input = false;
  bool has_usual_input = false;  // rows prepared for the first expert's `up` serve this one's

  // The working memory of one row. Each part is rounded up, so that the next is aligned.
  size_t row_bytes() const {
    const size_t floats = (gate ? 2 : 1) * up.out_stride() + down.out_stride();
    return floats * sizeof(float) + whole_lines(up.row_bytes) + whole_lines(down.row_bytes) +
           (gate_has_own_input ? whole_lines(gate->row_bytes) : 0);
  }
  static size_t whole_lines(size_t bytes) { return (bytes + kCacheLine - 1) & -size_t{kCacheLine}; }
};

// One expert's rows, and their places in the working memory.
struct Workload {
  // Moves `memory` past what it takes: visits.size() * expert.row_bytes().
  Workload(const PlannedExpert& expert, std::span<const Visit> visits, uint8_t*& memory)
      : expert(expert),
        visits(visits),
        up_input(take_input(expert.up, memory)),
        gate_input(expert.gate_has_own_input ? take_input(*expert.gate, memory) : up_input),
        down_input(take_input(expert.down, memory)),
        gates(expert.gate ? take_output(*expert.gate, memory) : nullptr),
        ups(take_output(expert.up, memory)),
        answers(take_output(expert.down, memory)) {}

  PreparedRows take_input(const PlannedLinear& layer, uint8_t*& memory) const {
    const size_t bytes = visits.size() * PlannedExpert::whole_lines(layer.row_bytes);
    return {layer, static_cast<int>(visits.size()), std::exchange(memory, memory + bytes)};
  }
  float* take_output(const PlannedLinear& layer, uint8_t*& memory) const {
    const size_t bytes = visits.size() * layer.out_stride() * sizeof(float);
    return reinterpret_cast<float*>(std::exchange(memory, memory + bytes));
  }

  void borrow_input(const Workload& earlier) {
    borrows_input = true;
    up_input = earlier.up_input;
    if (!expert.gate_has_own_input) gate_input = up_input;
  }

  const PlannedExpert& expert;
  std::span<const Visit> visits;
  bool borrows_input = false;  // from an earlier workload with the same rows
  PreparedRows up_input;
  PreparedRows gate_input;
  PreparedRows down_input;
  float* gates;
  float* ups;  // and then what the activation makes of them
  float* answers;
};

struct ExpertsOp {
  void operator()(const Pass& pass) const;
  void run_wave(const Pass& pass, std::span<const Visit> visits, size_t bytes) const;
  void add_adapters(const Pass& pass, const Workload& work, LowRankProducts& ups,
                    LowRankProducts& downs) const;
  void activate_row(const Kernels& kernels, const Workload& work, size_t row) const;
  void add_answers(const Pass& pass, const std::vector<Workload>& wave) const;

  Value x;
  Value scores;
  Value out;
  std::vector<PlannedExpert> members;
  Routing routing;
  ExpertActivation activation;
};

void ExpertsOp::add_adapters(const Pass& pass, const Workload& work, LowRankProducts& ups,
                             LowRankProducts& downs) const {
  using Input = LowRankProducts::Input;
  const int rows = static_cast<int>(work.visits.size());
  auto outer = [&](int row) {
    return Input{work.visits[row].row, pass.row(x, work.visits[row].row)};
  };
  if (work.gates) ups.add(work.expert.gate->matrix, rows, outer);
  ups.add(work.expert.up.matrix, rows, outer);
  downs.add(work.expert.down.matrix, rows, [&](int row) {
    return Input{work.visits[row].row, work.ups + size_t{1} * row * work.expert.up.out_stride()};
  });
}

void ExpertsOp::activate_row(const Kernels& kernels, const Workload& work, size_t row) const {
  const int width = work.expert.up.matrix.layout.outputs;
  float* up = work.ups + row * work.expert.up.out_stride();
  const float* gate = work.gates ? work.gates + row * work.expert.up.out_stride() : nullptr;
  if (const auto* clamped = std::get_if<ClampedSwiglu>(&activation)) {
    kernels.clamped_swiglu(gate, up, clamped->limit, clamped->slope, width, up);
  } else {
    kernels.activate(std::get<Activation>(activation), gate ? gate : up, gate ? up : nullptr, width,
                     up);
  }
  work.down_input.fill(static_cast<int>(row), up);
}

// Threads take columns, since one row may have several experts in the wave.
void ExpertsOp::add_answers(const Pass& pass, const std::vector<Workload>& wave) const {
  constexpr int kTaskColumns = 256;
  pass.share_if_long(ceil_div(x.width, kTaskColumns), [&](int task, int) {
    const int first = task * kTaskColumns;
    const int count = std::min(kTaskColumns, x.width - first);
    for (const Workload& work : wave) {
      const float* answer = work.answers + first;
      for (Visit visit : work.visits) {
        pass.device.kernels.add_scaled(answer, visit.weight, count,
                                       pass.row(out, visit.row) + first);
        answer += out.stride();
      }
    }
  });
}

void ExpertsOp::run_wave(const Pass& pass, std::span<const Visit> visits, size_t bytes) const {
  uint8_t* memory = pass.device.scratch().shared.reserve<uint8_t>(bytes);
  std::vector<Workload> wave;
  std::vector<std::pair<int, int>> rows;  // by visit: its workload, and its row there
  wave.reserve(std::min(visits.size(), members.size()));
  rows.reserve(visits.size());
  for (auto first = visits.begin(); first != visits.end();) {
    const auto end =
        std::ranges::upper_bound(first, visits.end(), first->expert, {}, &Visit::expert);
    for (int row = 0; row < end - first; ++row) rows.emplace_back(wave.size(), row);
    wave.emplace_back(members[first->expert], std::span(first, end), memory);
    first = end;
  }

  if (pass.is_short()) {
    const Workload* alone[kShortPassRows] = {};  // by row, a workload of that row only
    for (Workload& work : wave) {
      if (work.visits.size() > 1 || !work.expert.has_usual_input) continue;
      const Workload*& earlier = alone[work.visits[0].row];
      if (earlier) work.borrow_input(*earlier);
      earlier = &work;
    }
  }

  pass.share_if_long(static_cast<int>(rows.size()), [&](int visit, int) {
    const auto [index, row] = rows[visit];
    const float* from = pass.row(x, visits[visit].row);
    if (!wave[index].borrows_input) wave[index].up_input.fill(row, from);
    if (wave[index].expert.gate_has_own_input) wave[index].gate_input.fill(row, from);
  });
  Products ups(2 * wave.size());
  Products downs(wave.size());
  LowRankProducts adapted_ups(pass);
  LowRankProducts adapted_downs(pass);
  for (const Workload& work : wave) {
    const int stride = work.expert.up.out_stride();
    if (work.gates) ups.add(*work.expert.gate, work.gate_input, work.gates, stride);
    ups.add(work.expert.up, work.up_input, work.ups, stride);
    downs.add(work.expert.down, work.down_input, work.answers, out.stride());
    if (!pass.batch.adapters.empty()) add_adapters(pass, work, adapted_ups, adapted_downs);
  }
  const std::vector<ReadAhead> first_reads = downs.first_reads(pass.device.threads);
  Pass before_downs = pass;
  before_downs.upcoming = first_reads.data();
  ups.run(before_downs, adapted_ups.start());
  before_downs.share_if_long(static_cast<int>(rows.size()), [&](int visit, int) {
    activate_row(pass.device.kernels, wave[rows[visit].first], rows[visit].second);
  });
  downs.run(pass, adapted_downs.start());
  add_answers(pass, wave);
  pass.counts.experts += std::ssize(wave);
}

void ExpertsOp::operator()(const Pass& pass) const {
  const std::vector<Visit> visits = route(pass, scores, routing);
  // The plans are as cold as the weights, and would otherwise be waited for one after another.
  if (pass.is_short()) {
    for (Visit visit : visits) prefetch_bytes(&members[visit.expert], sizeof(PlannedExpert));
  }
  pass.share_if_long(pass.rows,
                     [&](int row, int) { std::fill_n(pass.row(out, row), x.width, 0.f); });
  const size_t wave_bytes = pass.is_short() ? SIZE_MAX : kWaveBytesPerThread * pass.device.threads;
  size_t first = 0;
  size_t bytes = 0;
  for (size_t end = 1; end <= visits.size(); ++end) {
    const int expert = visits[end - 1].expert;
    bytes += members[expert].row_bytes();
    if (end == visits.size() || (bytes >= wave_bytes && visits[end].expert != expert)) {
      run_wave(pass, std::span(visits).subspan(first, end - first), std::exchange(bytes, 0));
      first = end;
    }
  }
}

}  // namespace

Value experts(Program& program, Value x, Value scores, std::vector<Expert> members, Routing routing,
              ExpertActivation activation, bool exact) {
  check(std::ssize(members) == scores.width, "each expert needs one score");
  check_routing(routing, scores.width);
  auto plan = [&](Linear& layer, int inputs, int outputs) {
    check(layer.matrix.layout.outputs == outputs, "an expert's matrices do not fit together");
    return PlannedLinear(program.device.kernels, std::move(layer), inputs, exact);
  };
  std::vector<PlannedExpert> planned;
  for (Expert& expert : members) {
    check(expert.gate || std::holds_alternative<Activation>(activation),
          "a clamped SwiGLU needs a gate");
    const int inner = expert.up.matrix.layout.outputs;
    PlannedExpert& own = planned.emplace_back(PlannedExpert{
        std::nullopt, plan(expert.up, x.width, inner), plan(expert.down, inner, x.width)});
    own.has_usual_input = own.up.shares_input_with(planned[0].up);
    if (!expert.gate) continue;
    own.gate = plan(*expert.gate, x.width, inner);
    own.gate_has_own_input = !own.gate->shares_input_with(own.up);
  }
  const Value out = program.new_value(x.width);
  program.append("experts", {x, scores}, {out},
                 ExpertsOp{x, scores, out, std::move(planned), std::move(routing), activation});
  return out;
}

}  // namespace forerun
