// A model's forward pass as a list of operations: recorded once, replayed for any row count.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/batch.h"
#include "core/device.h"

namespace forerun {

// Names a [rows, width] array of floats.
struct Value {
  uint64_t program;  // its serial number
  int id;
  int width;
  // A view is some columns of the value with its id, and can only be read.
  int first_column = 0;
  int whole_width = width;

  bool is_view() const { return width < whole_width; }
  // Floats from one row to the next. Kernels may overwrite the padding, and never rely on it.
  int stride() const { return round_up(whole_width, kOutputUnit); }
};

// What an operation sees while a program runs.
struct Pass {
  Device& device;
  const Batch& batch;
  int rows;
  std::vector<float*> memory;  // by value id

  float* row(Value value, int index) const {
    return memory[value.id] + static_cast<size_t>(index) * value.stride() + value.first_column;
  }

  // Calls work(row) for every row: on this thread alone when that beats handing rows out.
  template <class Work>
  void each_row(int width, const Work& work) const {
    constexpr int kFloatsPerTask = 8192;
    const int step = ceil_div(kFloatsPerTask, width);
    device.pool().run(ceil_div(rows, step), [&](int task, int) {
      for (int row = task * step; row < smaller(rows, (task + 1) * step); ++row) work(row);
    });
  }
};

class Program {
 public:
  using Action = std::function<void(const Pass&)>;

  explicit Program(Device& device);

  Value input(int width);
  Value new_value(int width);
  Value view(Value value, int start, int width) const;
  void append(const char* name, std::vector<Value> reads, std::vector<Value> writes, Action action);
  void finish(std::vector<Value> results);

  // A finished program records nothing more, so any thread may then call the two functions below.
  void check_finished() const;

  // Each array is [rows, stride] of the matching input or output.
  void run(const Batch& batch, int rows, const std::vector<float*>& input_arrays,
           const std::vector<float*>& output_arrays);

  // Seconds by operation name since the last call.
  std::map<std::string, double> take_profile();

  Device& device;
  std::vector<Value> inputs;
  std::vector<Value> outputs;

 private:
  struct Operation {
    const char* name;
    std::vector<Value> reads;
    std::vector<Value> writes;
    Action action;
    double seconds = 0;
  };
  static constexpr int kCallerOwned = -1;

  void check_known(const std::vector<Value>& values) const;
  void check_recording() const;
  void assign_slots();

  const uint64_t serial_;
  bool finished_ = false;
  std::vector<Value> values_;
  std::vector<Operation> operations_;
  std::vector<int64_t> slot_starts_;  // by value id, in floats a row; or kCallerOwned
  int64_t floats_per_row_ = 0;
};

}  // namespace forerun
