#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>

#include "core/numbers.h"

namespace forerun {

// Working memory that is aligned to a cache line and only ever grows.
class Buffer {
 public:
  // Room for `count` values. Growing forgets the contents and yields zeros.
  template <class T>
  T* reserve(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > capacity_) {
      memory_.reset();
      capacity_ = 0;
      memory_.reset(::operator new(bytes, kAlignment));
      std::memset(memory_.get(), 0, bytes);
      capacity_ = bytes;
    }
    return data<T>();
  }

  template <class T>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Release {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };

  std::unique_ptr<void, Release> memory_;
  size_t capacity_ = 0;
};

}  // namespace forerun
