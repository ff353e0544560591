#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "core/buffer.h"
#include "core/thread_pool.h"
#include "kernels/kernels.h"

namespace forerun {

// Working memory. Nothing in it outlasts a pass.
struct Scratch {
  Buffer values;                   // of the running program
  std::vector<Buffer> transients;  // of the running program, by thread
  Buffer counters;                 // of the running epilogue, and all zero between operations
  Buffer shared;                   // of the running operation
  std::vector<Buffer> by_thread;   // of the running operation

  // Room for so many floats, by thread.
  std::vector<float*> for_each_thread(size_t floats) {
    std::vector<float*> memory;
    memory.reserve(by_thread.size());
    for (Buffer& buffer : by_thread) memory.push_back(buffer.reserve<float>(floats));
    return memory;
  }
};

// One instruction set's kernels, with the threads and working memory that run them.
class Device {
 public:
  Device(const std::string& isa, int threads);
  ~Device();

  // Locks the device. Take it before using the pool or any scratch, since several threads may call.
  [[nodiscard]] std::unique_lock<std::mutex> acquire();
  // The same, but the lock is not owned if the device is busy.
  [[nodiscard]] std::unique_lock<std::mutex> try_acquire();

  ThreadPool& pool() { return crew_.load()->pool; }
  Scratch& scratch() { return crew_.load()->scratch; }

  const Kernels& kernels;
  const int threads;

 private:
  // What a fork leaves unusable, or half changed, in the child, which then gets a new one.
  struct Crew {
    explicit Crew(int threads);
    int forks;  // that led to the process which made it
    std::mutex busy;
    ThreadPool pool;
    Scratch scratch;
  };

  Crew& own_crew();

  std::atomic<Crew*> crew_;
};

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> supported_isas();

}  // namespace forerun
