// What a thread fetches into its caches while it waits, so that memory is busy between jobs too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/prefetch.h"

namespace forerun {

// A few runs of bytes, which are prefetched side by side, as a kernel will read them. It is plain
// data and a prefetch cannot fault, so a copy may outlive the memory that it names.
class alignas(kCacheLine) ReadAhead {
 public:
  // In all runs together. More gains nothing, and slows the thread that is at work.
  static constexpr size_t kMostBytes = 128 << 10;

  void add(const uint8_t* start, size_t bytes) {
    if (count_ == kMostRuns || bytes == 0) return;
    runs_[count_++] = {reinterpret_cast<uintptr_t>(start), static_cast<uint32_t>(bytes)};
  }

  // Prefetches a few more lines, or returns false. Processors drop prefetches that come faster
  // than memory answers, so this is about what one pause of a spinning thread leaves time for.
  bool advance() {
    if (count_ == 0) return false;
    for (int line = 0; line < kLinesAtOnce && count_ > 0; ++line) {
      if (++turn_ >= count_) turn_ = 0;
      Run& run = runs_[turn_];
      prefetch_stream(reinterpret_cast<const void*>(run.next), to_first_level_);
      run.next += kCacheLine;
      if (run.bytes <= kCacheLine) {
        run = runs_[--count_];
      } else {
        run.bytes -= kCacheLine;
      }
    }
    return true;
  }

 private:
  static constexpr int kMostRuns = 23;
  static constexpr int kLinesAtOnce = 12;
  struct Run {
    uintptr_t next;
    uint32_t bytes;
  };

  int16_t count_ = 0;
  int16_t turn_ = 0;
  bool to_first_level_ = prefers_first_level();
  Run runs_[kMostRuns] = {};
};

}  // namespace forerun
