#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>

#include "core/numbers.h"

namespace forerun {

// Working memory that is aligned to a cache line and only ever grows.
class Buffer {
 public:
  // Room for `count` values. Growing forgets the contents and yields zeros.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > capacity_) grow(count * sizeof(T));
    return data<T>();
  }

  template <class T>
  T* data() const {
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Release {
    void operator()(void* memory) const { std::free(memory); }
  };

  void grow(size_t bytes);

  std::unique_ptr<void, Release> memory_;
  size_t capacity_ = 0;
};

}  // namespace forerun
