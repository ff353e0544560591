// A model's forward pass as a list of operations: recorded once, replayed for any row count.
//
// Row-wise operations that follow each other become one stage, which takes a row through all of
// them before the next row. A value that only its own stage reads then never leaves the cache.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/pass.h"

namespace forerun {

class Program {
 public:
  using Action = std::function<void(const Pass&)>;
  using RowAction = std::function<void(const Pass&, int row)>;  // must not throw

  explicit Program(Device& device);

  Value input(int width);
  Value new_value(int width);
  Value view(Value value, int start, int width) const;
  // `first_reads` has an entry for each thread, or none.
  void append(const char* name, std::vector<Value> reads, std::vector<Value> writes, Action action,
              std::vector<ReadAhead> first_reads = {});
  // An operation that reads only the given row of each value.
  void append_rowwise(std::vector<Value> reads, Value result, RowAction action);
  // A check of the batch, which is made before any operation runs.
  void require(Action condition);
  void finish(std::vector<Value> results);

  // A finished program records nothing more, so any thread may then call the two functions below.
  void check_finished() const;

  // Each array is [rows, stride] of the matching input or output.
  PassCounts run(const Batch& batch, int rows, const std::vector<float*>& input_arrays,
                 const std::vector<float*>& output_arrays);

  // Seconds by operation name since the last call.
  std::map<std::string, double> take_profile();

  Device& device;
  std::vector<Value> inputs;
  std::vector<Value> outputs;

 private:
  // One operation, or any number of row-wise ones.
  struct Stage {
    const char* name;
    Action action = nullptr;
    std::vector<RowAction> row_actions = {};
    const ReadAhead* upcoming = nullptr;  // the `first_reads` of the next stage that has any
    int64_t transient_floats = 0;
    int64_t written_floats = 0;  // for each row
    double seconds = 0;
    std::vector<Value> reads = {};
    std::vector<Value> writes = {};
    std::vector<ReadAhead> first_reads = {};

    void run_rows(const Pass& pass) const;
  };

  void check_known(const std::vector<Value>& values) const;
  void check_recording() const;
  void assign_places();

  const uint64_t serial_;
  bool finished_ = false;
  std::vector<Value> values_;
  std::vector<Action> conditions_;
  std::vector<Stage> stages_;
  std::vector<Place> places_;  // by value id
  int64_t floats_per_row_ = 0;
  int64_t transient_floats_ = 0;  // the most of any stage
};

}  // namespace forerun
