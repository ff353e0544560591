// Prefetches of more than a line. They have internal linkage, as kernels call them too.
#pragma once

#include <cstddef>

#include "core/matrix.h"

namespace forerun {

static inline void prefetch_bytes(const void* start, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLine) prefetch(static_cast<const char*>(start) + i);
}

// A line of a long stream from memory. Where the processor `prefers_first_level`, prefetches into
// the second level hold up the arithmetic around them, and those into the first do not.
static inline void prefetch_stream(const void* address, bool to_first_level) {
  if (to_first_level) return __builtin_prefetch(address, 0, 3);
  prefetch(address);
}

}  // namespace forerun
