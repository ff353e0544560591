#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "core/numbers.h"

namespace forerun {

// Runs the tasks of one job at a time on the calling thread and its workers.
//
// Each thread starts on its own contiguous share of the tasks, so that its prefetches run on
// from one task into the next, and then takes from the others. A job ends when its tasks are
// done, not when every thread has looked in: a worker that is off its core delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, thread) for every index below count. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    auto call = [](const void* closure, int index, int thread) {
      (*static_cast<const Task*>(closure))(index, thread);
    };
    run_job({call, &task}, count);
  }

 private:
  struct Job {
    void (*call)(const void* closure, int index, int thread);
    const void* closure;
  };
  struct alignas(kCacheLine) Share {
    std::atomic<int> unclaimed{0};
    int end = 0;
  };

  void run_job(Job job, int count);
  void help(int thread);
  void serve(int thread);
  void await_job(uint64_t seen);
  void announce();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kCacheLine) std::atomic<uint64_t> jobs_started_{0};
  Job job_{};
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace forerun
