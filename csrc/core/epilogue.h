// Work that follows a job, done inside that job.
//
// Many steps need only the same columns of their inputs: an activation, a head's norm or rotation,
// the rounding of a product's input. The job's tasks say which columns they have written, and the
// one that completes a group of columns takes it through those steps. That needs no barrier, keeps
// all threads busy, and finds the columns in the cache of the core that wrote them.
#pragma once

#include <functional>
#include <vector>

#include "core/pass.h"

namespace forerun {

// Beyond this, a group's rows lie too far apart for the caches, and the steps go by row.
constexpr int kMostEpilogueRows = 64;
// Groups are multiples of this, so that no kernel's block of inputs is cut.
constexpr int kEpilogueColumns = 256;

class Epilogue {
 public:
  using Work = std::function<void(const Pass&, Columns)>;  // over all rows; must not throw

  // `sources` are results of the job, or views of them, and equally wide.
  void add(std::vector<Value> sources, int group, Work work);
  bool empty() const { return branches_.empty(); }
  size_t counter_bytes() const { return counters_ * sizeof(Counter); }

  void wrote(const Pass& pass, Value value, int rows, Columns columns, int thread) const;

 private:
  struct Branch {
    std::vector<Value> sources;
    int group;  // columns
    int first_counter;
    Work work;
  };
  // The floats of a group that have been written. It is zero again once the group is done.
  struct alignas(kCacheLine) Counter {
    int64_t floats;
  };

  std::vector<Branch> branches_;
  int counters_ = 0;
};

}  // namespace forerun
