#include "core/program.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <utility>

#include "core/check.h"

namespace forerun {
namespace {

std::atomic<uint64_t> programs_made = 0;

}  // namespace

Program::Program(Device& device, bool takes_adapters)
    : device(device), takes_adapters(takes_adapters), serial_(++programs_made) {}

void Program::check_recording() const { check(!finished_, "the program is already finished"); }

void Program::check_finished() const { check(finished_, "the program is not finished"); }

Value Program::new_value(int width) {
  check_recording();
  check(width >= 1 && width <= 1 << 24, "a value's width must be 1 to 2^24");
  return values_.emplace_back(Value{serial_, static_cast<int>(values_.size()), width});
}

Value Program::input(int width) { return inputs.emplace_back(new_value(width)); }

Value Program::view(Value value, int start, int width) const {
  check_known({value});
  return {serial_, value.id, width, value.first_column + start, value.whole_width};
}

void Program::check_known(const std::vector<Value>& values) const {
  for (Value value : values) {
    check(value.program == serial_, "a value belongs to another program");
  }
}

void Program::append(const char* name, std::vector<Value> reads, std::vector<Value> writes,
                     Action action, Fusion fusion) {
  check_recording();
  check_known(reads);
  stages_.push_back({.name = name,
                     .action = std::move(action),
                     .reads = std::move(reads),
                     .writes = std::move(writes),
                     .fusion = std::move(fusion)});
}

void Program::append_rowwise(std::vector<Value> reads, Value result, RowAction action) {
  auto whole = [action = std::move(action)](const Pass& pass, int row, Columns) {
    action(pass, row);
  };
  append_step({std::move(whole), result.width, 0, {}, std::move(reads)}, result);
}

void Program::append_columnwise(std::vector<Value> reads, Value result, int unit,
                                ColumnsAction action, std::vector<Value> whole_reads) {
  const int width = reads[0].width;
  append_step({std::move(action), width, unit, std::move(reads), std::move(whole_reads)}, result);
}

void Program::append_step(Step step, Value result) {
  check_recording();
  check_known(step.reads);
  check_known(step.whole_reads);
  if (stages_.empty() || stages_.back().action) stages_.push_back({"row-wise"});
  Stage& stage = stages_.back();
  stage.reads.insert(stage.reads.end(), step.reads.begin(), step.reads.end());
  stage.reads.insert(stage.reads.end(), step.whole_reads.begin(), step.whole_reads.end());
  stage.writes.push_back(result);
  stage.written_floats += result.width;
  stage.steps.push_back(std::move(step));
}

void Program::require(Action condition) {
  check_recording();
  conditions_.push_back(std::move(condition));
}

void Program::finish(std::vector<Value> results) {
  check_recording();
  check_known(results);
  std::vector<Place> places(values_.size(), {Place::workspace, 0});
  int arrays = 0;
  for (Value value : inputs) places[value.id] = {Place::caller, arrays++};
  for (Value value : results) {
    check(places[value.id].kind != Place::caller && !value.is_view(),
          "each result must be a new, distinct value");
    places[value.id] = {Place::caller, arrays++};
  }
  places_ = std::move(places);
  outputs = std::move(results);
  for (size_t at = 0; at + 1 < stages_.size(); ++at) {
    Stage& job = stages_[at];
    if (!job.fusion.reports_columns) continue;
    job.epilogue = stages_[at + 1].as_epilogue_of(job);
    counter_bytes_ = std::max(counter_bytes_, job.epilogue.counter_bytes());
    if (!job.epilogue.empty()) ++at;
  }
  assign_places();
  const ReadAhead* upcoming = nullptr;
  for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) {
    stage->upcoming = upcoming;
    if (!stage->fusion.first_reads.empty()) upcoming = stage->fusion.first_reads.data();
  }
  finished_ = true;
}

bool Program::Stage::makes(Value value) const {
  return std::ranges::find(writes, value.id, &Value::id) != writes.end();
}

// The steps of one width form a branch. The result is empty unless every step has its place in one.
Epilogue Program::Stage::as_epilogue_of(const Stage& job) const {
  constexpr int kWidestGroup = 4096;
  Epilogue epilogue;
  if (fusion.by_columns && job.makes(reads[0]))
    epilogue.add(reads, fusion.group, fusion.by_columns);

  struct Branch {
    std::vector<Value> sources;
    std::vector<const ColumnsAction*> actions;
    int group = kEpilogueColumns;
  };
  std::map<int, Branch> branches;
  for (const Step& step : steps) {
    if (step.unit == 0 || step.unit > 2 * kEpilogueColumns) return {};
    for (Value value : step.whole_reads) {
      if (makes(value) || job.makes(value)) return {};
    }
    Branch& branch = branches[step.width];
    for (Value value : step.reads) {
      if (makes(value) && value.is_view()) return {};
      if (job.makes(value)) branch.sources.push_back(value);
    }
    branch.actions.push_back(&step.action);
    branch.group = std::lcm(branch.group, step.unit);
    if (branch.group > kWidestGroup) return {};
  }
  for (auto& [width, branch] : branches) {
    if (branch.sources.empty()) return {};
    auto work = [actions = std::move(branch.actions)](const Pass& pass, Columns columns) {
      for (int row = 0; row < pass.rows; ++row) {
        for (const ColumnsAction* action : actions) (*action)(pass, row, columns);
      }
    };
    epilogue.add(std::move(branch.sources), branch.group, std::move(work));
  }
  return epilogue;
}

// A value's memory is reused after the stage that last reads it, so the workspace is a few layers'
// worth. Starts that do not fit are cut short, and `run` then refuses the program.
void Program::assign_places() {
  std::vector<size_t> last_use(values_.size(), 0);
  for (size_t step = 0; step < stages_.size(); ++step) {
    // An epilogue writes while its job is still at work.
    const size_t end = step + !stages_[step].epilogue.empty();
    for (Value value : stages_[step].writes) last_use[value.id] = end;
    for (Value value : stages_[step].reads) last_use[value.id] = end;
  }
  std::vector<std::vector<Value>> dying(stages_.size());
  std::map<int, std::vector<int32_t>> free_by_stride;
  for (size_t step = 0; step < stages_.size(); ++step) {
    Stage& stage = stages_[step];
    for (Value value : stage.writes) {
      Place& place = places_[value.id];
      if (place.kind == Place::caller) continue;
      if (!stage.action && last_use[value.id] == step) {
        place = {Place::transient, static_cast<int32_t>(stage.transient_floats)};
        stage.transient_floats += value.stride();
        continue;
      }
      std::vector<int32_t>& free = free_by_stride[value.stride()];
      if (free.empty()) {
        free.push_back(static_cast<int32_t>(floats_per_row_));
        floats_per_row_ += value.stride();
      }
      place.start = free.back();
      free.pop_back();
      dying[last_use[value.id]].push_back(value);
    }
    for (Value value : dying[step]) {
      free_by_stride[value.stride()].push_back(places_[value.id].start);
    }
    transient_floats_ = std::max(transient_floats_, stage.transient_floats);
  }
}

void Program::Stage::run_rows(const Pass& pass) const {
  constexpr int64_t kFloatsPerTask = 8192;
  const int task_rows = static_cast<int>(std::max<int64_t>(1, kFloatsPerTask / written_floats));
  pass.share_if_long(ceil_div(pass.rows, task_rows), [&](int task, int thread) {
    const Pass own = pass.on_thread(thread);
    for (int row = task * task_rows; row < smaller(pass.rows, (task + 1) * task_rows); ++row) {
      for (const Step& step : steps) step.action(own, row, {0, step.width});
    }
  });
}

PassCounts Program::run(const Batch& batch, int rows, const std::vector<float*>& input_arrays,
                        const std::vector<float*>& output_arrays) {
  using Clock = std::chrono::steady_clock;
  check(floats_per_row_ + transient_floats_ <= INT32_MAX,
        "the program's values are too wide together");
  const auto turn = device.acquire();

  std::vector<float*> arrays = input_arrays;
  arrays.insert(arrays.end(), output_arrays.begin(), output_arrays.end());
  float* workspace = device.scratch().values.reserve<float>(floats_per_row_ * rows);
  for (Buffer& own : device.scratch().transients) own.reserve<float>(transient_floats_);
  device.scratch().counters.reserve<uint8_t>(counter_bytes_);
  PassCounts counts;
  Pass pass{device, batch, rows, counts, places_.data(), workspace, arrays.data()};
  for (const Action& condition : conditions_) condition(pass);

  const uint64_t barriers_before = device.pool().barriers();
  auto started = Clock::now();
  for (Stage& stage : stages_) {
    if (std::exchange(pass.epilogue, nullptr)) continue;
    if (rows <= kMostEpilogueRows && !stage.epilogue.empty()) pass.epilogue = &stage.epilogue;
    pass.upcoming = stage.upcoming;
    if (stage.action) {
      stage.action(pass);
    } else {
      stage.run_rows(pass);
    }
    const auto ended = Clock::now();
    stage.seconds += std::chrono::duration<double>(ended - started).count();
    started = ended;
  }
  counts.barriers = static_cast<int64_t>(device.pool().barriers() - barriers_before);
  return counts;
}

std::map<std::string, double> Program::take_profile() {
  const auto turn = device.acquire();
  std::map<std::string, double> seconds;
  for (Stage& stage : stages_) seconds[stage.name] += std::exchange(stage.seconds, 0);
  return seconds;
}

}  // namespace forerun
