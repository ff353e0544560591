// The states of convolutions and recurrences. Python allocates the memory and hands out its parts.
//
// Memory is the slots, then the log rows, all of floats. A slot holds one sequence's states in
// every layer. A log row holds what one draft row gave to every layer, so that the row can be
// applied to a state after the pass:
//
//                 in a slot                            in a log row
//   convolution   [rows, oldest first][stride]         [stride], the row's input
//   recurrence    [head][strip][key_dim][32 columns]   [head] updates; see RecurrentShape
//
// The columns of a head's matrix never meet, so a strip of them can stay in the nearest cache
// while all the rows of a span go by.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/batch.h"
#include "kernels/kernels.h"

namespace forerun {

constexpr int kMostTaps = 64;

struct ConvShape {
  int width;
  int rows;  // the taps, less one
  size_t slot_start = 0;
  size_t log_start = 0;

  int stride() const { return round_up(width, kOutputUnit); }
};

struct RecurrentShape {
  int heads;
  int key_dim;
  int value_dim;
  bool delta_rule;
  size_t slot_start = 0;
  size_t log_start = 0;

  int strips() const { return ceil_div(value_dim, kStrip); }
  size_t strip_floats() const { return size_t{1} * key_dim * kStrip; }
  size_t strip_start(int head, int strip) const {
    return slot_start + (head * strips() + strip) * strip_floats();
  }

  // An update is what one token does to one head: [value, in whole strips][key][decay, gain].
  int key_start() const { return strips() * kStrip; }
  int decay_start() const { return key_start() + key_dim; }
  int update_floats() const { return round_up(decay_start() + 2, kLineFloats); }
  size_t update_start(int head) const { return log_start + size_t{1} * head * update_floats(); }
};

struct StateLayout {
  StateLayout(std::vector<ConvShape> convolutions, std::vector<RecurrentShape> recurrences);
  size_t bytes(int slots, int log_rows) const;

  std::vector<ConvShape> convolutions;
  std::vector<RecurrentShape> recurrences;
  size_t slot_floats = 0;
  size_t log_floats = 0;
};

// Stores that go past the caches are not ordered with the thread pool's, so a task ends with this.
inline void finish_saves() {
#if defined(__x86_64__)
  __builtin_ia32_sfence();
#endif
}

struct StateCache {
  StateLayout layout;
  int slots;
  int log_rows;
  float* data;  // aligned to a cache line
  std::shared_ptr<const void> data_owner = nullptr;

  // A slot's floats, or null for kNoSlot, which stands for zeros.
  float* slot(int index) const {
    return index == kNoSlot ? nullptr : data + index * layout.slot_floats;
  }
  float* log_row(int index) const {
    return data + slots * layout.slot_floats + index * layout.log_floats;
  }

  void check_slot(int index) const;
  void check_log(int first, int count) const;
  // Checks that each span can be walked from its source, and that none writes what another uses.
  void check_spans(const Batch& batch) const;
};

}  // namespace forerun
