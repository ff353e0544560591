#include "core/state_cache.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace forerun {
namespace {

void check_shape(const Span& span) {
  int count = 0;
  for (StateSave save : span.states.saves) {
    check(save.rows >= count && save.rows <= span.rows, "saves must ascend, within their span");
    count = save.rows;
  }
  for (int row = 1; row < span.rows; ++row) {
    const int parent = span.parent_row(row);
    check(row >= count || parent == row - 1, "the rows up to a save must be a chain");
    check(parent >= 0 || parent == span.parent_row(0),
          "a span with states can have only one parent outside it");
  }
}

}  // namespace

StateLayout::StateLayout(std::vector<ConvShape> all_convolutions,
                         std::vector<RecurrentShape> all_recurrences)
    : convolutions(std::move(all_convolutions)), recurrences(std::move(all_recurrences)) {
  check(convolutions.size() + recurrences.size() <= 4096, "a model can have at most 4096 states");
  for (RecurrentShape& shape : recurrences) {
    for (int size : {shape.heads, shape.key_dim, shape.value_dim}) {
      check(size >= 1 && size <= kLargestHead, "each size of a recurrence must be 1 to 1024");
    }
    shape.slot_start = slot_floats;
    shape.log_start = log_floats;
    slot_floats = shape.strip_start(shape.heads, 0);
    log_floats = shape.update_start(shape.heads);
  }
  for (ConvShape& shape : convolutions) {
    check(shape.width >= 1 && shape.width <= 1 << 24, "a convolution's width must be 1 to 2^24");
    check(shape.rows >= 0 && shape.rows < kMostTaps, "a convolution needs 1 to 64 taps");
    shape.slot_start = slot_floats;
    shape.log_start = log_floats;
    slot_floats += size_t{1} * shape.rows * shape.stride();
    log_floats += shape.stride();
  }
}

size_t StateLayout::bytes(int slots, int log_rows) const {
  for (auto [count, floats] : {std::pair(slots, slot_floats), std::pair(log_rows, log_floats)}) {
    check(count >= 0 && count <= 1 << 28 && floats <= (size_t{1} << 56) / std::max(count, 1),
          "a state cache needs 0 to 2^28 slots and log rows");
  }
  return (slots * slot_floats + log_rows * log_floats) * sizeof(float);
}

void StateCache::check_slot(int index) const {
  check(index >= 0 && index < slots, "a state slot lies outside the cache");
}

void StateCache::check_log(int first, int count) const {
  check(first >= 0 && first <= log_rows - count, "a log row lies outside the cache");
}

void StateCache::check_spans(const Batch& batch) const {
  std::vector<int> saved;
  std::vector<std::pair<int, int>> logged;  // [first, end)
  for (const Span& span : batch.spans) {
    check_shape(span);
    if (span.states.source != kNoSlot) check_slot(span.states.source);
    for (StateSave save : span.states.saves) {
      check_slot(save.slot);
      saved.push_back(save.slot);
    }
    const int drafts = span.rows - span.states.certain_rows();
    if (span.states.log == kNoSlot || drafts == 0) continue;
    check_log(span.states.log, drafts);
    logged.emplace_back(span.states.log, span.states.log + drafts);
  }
  std::ranges::sort(saved);
  check(std::ranges::adjacent_find(saved) == saved.end(), "a pass saves to one slot twice");
  for (const Span& span : batch.spans) {
    check(!std::ranges::binary_search(saved, span.states.source),
          "a pass cannot save to a slot that it starts from");
  }
  std::ranges::sort(logged);
  for (size_t i = 1; i < logged.size(); ++i) {
    check(logged[i - 1].second <= logged[i].first, "two spans share a log row");
  }
}

}  // namespace forerun
