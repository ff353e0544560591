// A model's forward pass as a list of operations: recorded once, replayed for any row count.
//
// Row-wise operations that follow each other become one stage, which takes a row through all of
// them before the next row. A value that only its own stage reads then never leaves the cache. A
// stage that can go by groups of columns instead becomes the epilogue of the job before it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/epilogue.h"

namespace forerun {

// What lets an operation be fused with its neighbours.
struct Fusion {
  std::vector<ReadAhead> first_reads = {};  // by thread, or none
  bool reports_columns = false;             // see `Pass::wrote`
  // If set, it does the operation for any group of `group` columns of its one input.
  Epilogue::Work by_columns = nullptr;
  int group = kEpilogueColumns;
};

class Program {
 public:
  using Action = std::function<void(const Pass&)>;
  // These two must not throw.
  using RowAction = std::function<void(const Pass&, int row)>;
  using ColumnsAction = std::function<void(const Pass&, int row, Columns)>;

  explicit Program(Device& device, bool takes_adapters = false);

  Value input(int width);
  Value new_value(int width);
  Value view(Value value, int start, int width) const;
  void append(const char* name, std::vector<Value> reads, std::vector<Value> writes, Action action,
              Fusion fusion = {});
  // An operation that reads only the given row of each value.
  void append_rowwise(std::vector<Value> reads, Value result, RowAction action);
  // The same, where each `unit` of columns needs only those of `reads`, which are equally wide,
  // and the whole row of `whole_reads`.
  void append_columnwise(std::vector<Value> reads, Value result, int unit, ColumnsAction action,
                         std::vector<Value> whole_reads = {});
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
  const bool takes_adapters;  // its products keep their inputs as floats too, which has a cost
  std::vector<Value> inputs;
  std::vector<Value> outputs;

 private:
  struct Step {
    ColumnsAction action;
    int width;
    int unit;  // 0 if it takes only whole rows
    std::vector<Value> reads;
    std::vector<Value> whole_reads;
  };

  // One operation, or any number of row-wise ones.
  struct Stage {
    const char* name;
    Action action = nullptr;
    std::vector<Step> steps = {};
    Epilogue epilogue = {};               // does the next stage, unless it is empty
    const ReadAhead* upcoming = nullptr;  // the `first_reads` of the next stage that has any
    int64_t transient_floats = 0;
    int64_t written_floats = 0;  // for each row
    double seconds = 0;
    std::vector<Value> reads = {};
    std::vector<Value> writes = {};
    Fusion fusion = {};

    bool makes(Value value) const;
    Epilogue as_epilogue_of(const Stage& job) const;
    void run_rows(const Pass& pass) const;
  };

  void append_step(Step step, Value result);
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
  size_t counter_bytes_ = 0;      // likewise
};

}  // namespace forerun
