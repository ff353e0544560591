#include "core/buffer.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace forerun {

// A large buffer takes huge pages, since a head's part of a prompt lies on another small page in
// each row.
void Buffer::grow(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const size_t unit = bytes >= kHugePage ? kHugePage : kCacheLine;
  bytes = (bytes + unit - 1) / unit * unit;
  memory_.reset();
  capacity_ = 0;
  memory_.reset(std::aligned_alloc(unit, bytes));
  if (!memory_) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
  if (unit == kHugePage) madvise(memory_.get(), bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory_.get(), 0, bytes);
  capacity_ = bytes;
}

}  // namespace forerun
