// What an operation sees while a program runs.
#pragma once

#include <cstdint>

#include "core/batch.h"
#include "core/device.h"

namespace forerun {

// Names a [rows, width] array of floats.
struct Value {
  uint64_t program;  // its serial number
  int id;
  int width;
  // A view is some columns of the value with its id. Only the maker of that value writes them.
  int first_column = 0;
  int whole_width = width;

  bool is_view() const { return width < whole_width; }
  // Floats from one row to the next. Kernels may overwrite the padding, and never rely on it.
  int stride() const { return round_up(whole_width, kOutputUnit); }
};

struct Columns {
  int first;
  int end;

  int count() const { return end - first; }
};

// Where a value's rows lie.
struct Place {
  enum Kind : int32_t {
    workspace,  // from `start` * rows on
    transient,  // one row at a time, at `start` in the memory of the thread that takes the row
    caller,     // in array number `start` of the inputs and outputs
  };
  Kind kind;
  int32_t start;
};

// The work of one pass.
struct PassCounts {
  int64_t barriers = 0;
  int64_t weight_bytes = 0;  // of the matrices that were multiplied
  int64_t experts = 0;       // that some row was sent to, over all layers
};

// Up to this many rows, a pass is bound by memory. The steps between its products then run on the
// calling thread, which needs no barrier, while the others fetch the next product's weights.
constexpr int kShortPassRows = 8;

class Epilogue;

struct Pass {
  Device& device;
  const Batch& batch;
  int rows;
  PassCounts& counts;
  const Place* places;  // by value id
  float* workspace;
  float* const* arrays;
  float* transients = nullptr;
  const ReadAhead* upcoming = nullptr;  // by thread, its first weights in the next product
  const Epilogue* epilogue = nullptr;   // of the running operation

  float* row(Value value, int index) const {
    const Place place = places[value.id];
    if (place.kind == Place::transient) return transients + place.start + value.first_column;
    float* first =
        place.kind == Place::caller ? arrays[place.start] : workspace + int64_t{place.start} * rows;
    return first + static_cast<size_t>(index) * value.stride() + value.first_column;
  }

  // The same pass, with this thread's memory for transient values.
  Pass on_thread(int thread) const {
    Pass own = *this;
    own.transients = device.scratch().transients[thread].data<float>();
    return own;
  }

  // Tells the epilogue that a task has written these columns in so many rows. An operation that
  // `reports_columns` does so once for each float of its results.
  void wrote(Value value, int row_count, Columns columns, int thread) const;

  bool is_short() const { return rows <= kShortPassRows; }

  // Calls task(index, thread) for every index below count, as one job of the threads.
  template <class Task>
  void share(int count, const Task& task) const {
    device.pool().run(count, task, upcoming);
  }

  // The same for light work, which a short pass does on this thread.
  template <class Task>
  void share_if_long(int count, const Task& task) const {
    if (!is_short()) return share(count, task);
    for (int index = 0; index < count; ++index) task(index, 0);
  }
};

}  // namespace forerun
