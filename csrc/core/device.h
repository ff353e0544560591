#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/thread_pool.h"
#include "kernels/kernels.h"

namespace forerun {

// One instruction set's kernels, with the threads and working memory that run them.
class Device {
 public:
  Device(const std::string& isa, int threads);
  ~Device();

  // Take this before using the pool or any scratch: calls from several threads queue here.
  [[nodiscard]] std::unique_lock<std::mutex> acquire();

  ThreadPool& pool() { return crew_->pool; }

  const Kernels& kernels;
  Buffer shared_scratch;
  std::vector<Buffer> thread_scratch;

 private:
  // What a fork leaves unusable in the child, which then gets a new one.
  struct Crew {
    explicit Crew(int threads);
    pid_t process;
    std::mutex busy;
    ThreadPool pool;
  };

  std::unique_ptr<Crew> crew_;
};

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> supported_isas();

}  // namespace forerun
