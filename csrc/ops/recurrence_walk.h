// Takes one head's state through the rows of a span, or through logged rows. Passes and replays
// share this code, and so their bits.
#pragma once

#include <span>
#include <vector>

#include "core/state_cache.h"

namespace forerun {

// The order in which rows are taken: depth first, so that few states exist at once.
//
// A row leaves its state in a numbered strip of working memory. The child with the most rows below
// it comes last and overwrites its parent's strip, while the others write to the next. So nothing
// is copied, a chain needs one strip, and a tree of n rows at most log2(n) + 1.
struct Walk {
  static constexpr int kNone = -1;

  struct Step {
    int row;
    int from;             // a strip, or kNone for the source slot
    int to;               // a strip, or kNone if the row has no children
    bool follows_parent;  // which has then recalled this row's key
    int save = kNoSlot;
  };
  struct Copy {
    int from;
    int to;
  };

  // `parents` are rows, and negative for the source.
  Walk(std::span<const int> parents, const StateSlots& slots);

  int source;
  std::vector<Step> steps;
  std::vector<Copy> copies;  // between slots, afterwards: saves of no rows, or of the same rows
  int strips = 1;
  int recalls = 0;  // the steps that do not follow their parent
};

// One head's inputs and results, by row.
struct HeadRows {
  const float* const* updates;  // see RecurrentShape; a pass has the query follow each
  size_t update_offset;         // added to each of those pointers
  float* out;                   // null in a replay
  size_t out_stride;
  float skip;
};

// While one exists, this thread takes denormal numbers for zeros. A decaying state would otherwise
// fill with them, and many processors are a hundred times slower on each.
class WithoutDenormals {
 public:
  WithoutDenormals();
  WithoutDenormals(const WithoutDenormals&) = delete;
  ~WithoutDenormals();

 private:
  uint64_t control_ = 0;
};

// Walks strips [first_strip, end_strip) of one head. `scratch` has room for walk.strips + 1 strips.
void walk_head(const Kernels& kernels, const StateCache& cache, const RecurrentShape& shape,
               const Walk& walk, const HeadRows& rows, int head, int first_strip, int end_strip,
               float* scratch);

}  // namespace forerun
