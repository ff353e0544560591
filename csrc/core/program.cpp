#include "core/program.h"

#include <atomic>
#include <chrono>
#include <utility>

#include "core/check.h"

namespace forerun {
namespace {

std::atomic<uint64_t> programs_made = 0;

}  // namespace

Program::Program(Device& device) : device(device), serial_(++programs_made) {}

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
                     Action action) {
  check_recording();
  check_known(reads);
  operations_.push_back({name, std::move(reads), std::move(writes), std::move(action)});
}

void Program::finish(std::vector<Value> results) {
  check_recording();
  check_known(results);
  std::vector<int64_t> slot_starts(values_.size(), 0);
  for (Value value : inputs) slot_starts[value.id] = kCallerOwned;
  for (Value value : results) {
    check(slot_starts[value.id] != kCallerOwned && !value.is_view(),
          "each result must be a new, distinct value");
    slot_starts[value.id] = kCallerOwned;
  }
  slot_starts_ = std::move(slot_starts);
  outputs = std::move(results);
  assign_slots();
  finished_ = true;
}

// A value's memory is reused after its last reader, so the workspace is a few layers' worth.
void Program::assign_slots() {
  std::vector<size_t> last_use(values_.size(), 0);
  for (size_t step = 0; step < operations_.size(); ++step) {
    for (Value value : operations_[step].writes) last_use[value.id] = step;
    for (Value value : operations_[step].reads) last_use[value.id] = step;
  }
  std::vector<std::vector<Value>> dying(operations_.size());
  std::map<int, std::vector<int64_t>> free_by_stride;
  for (size_t step = 0; step < operations_.size(); ++step) {
    for (Value value : operations_[step].writes) {
      if (slot_starts_[value.id] == kCallerOwned) continue;
      std::vector<int64_t>& free = free_by_stride[value.stride()];
      if (free.empty()) {
        free.push_back(floats_per_row_);
        floats_per_row_ += value.stride();
      }
      slot_starts_[value.id] = free.back();
      free.pop_back();
      dying[last_use[value.id]].push_back(value);
    }
    for (Value value : dying[step]) {
      free_by_stride[value.stride()].push_back(slot_starts_[value.id]);
    }
  }
}

void Program::run(const Batch& batch, int rows, const std::vector<float*>& input_arrays,
                  const std::vector<float*>& output_arrays) {
  using Clock = std::chrono::steady_clock;
  check(floats_per_row_ <= INT32_MAX, "the program's values are too wide together");
  const auto turn = device.acquire();

  float* workspace = device.scratch().values.reserve<float>(floats_per_row_ * rows);
  Pass pass{device, batch, rows, std::vector<float*>(values_.size())};
  for (Value value : values_) {
    if (slot_starts_[value.id] == kCallerOwned) continue;
    pass.memory[value.id] = workspace + slot_starts_[value.id] * rows;
  }
  for (size_t i = 0; i < inputs.size(); ++i) pass.memory[inputs[i].id] = input_arrays[i];
  for (size_t i = 0; i < outputs.size(); ++i) pass.memory[outputs[i].id] = output_arrays[i];

  auto started = Clock::now();
  for (Operation& operation : operations_) {
    operation.action(pass);
    const auto ended = Clock::now();
    operation.seconds += std::chrono::duration<double>(ended - started).count();
    started = ended;
  }
}

std::map<std::string, double> Program::take_profile() {
  const auto turn = device.acquire();
  std::map<std::string, double> seconds;
  for (Operation& operation : operations_) {
    seconds[operation.name] += std::exchange(operation.seconds, 0);
  }
  return seconds;
}

}  // namespace forerun
