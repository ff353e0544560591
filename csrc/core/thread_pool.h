#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "core/numbers.h"
#include "core/read_ahead.h"

namespace forerun {

// One turn of a loop that waits for another thread. `spins` counts the turns.
void relax(int spins);

// Runs the tasks of one job at a time on the calling thread and its workers.
//
// Each thread starts on its own contiguous share of the tasks, so that its prefetches run on
// from one task into the next, and then takes from the far ends of the others'. A job ends when its
// tasks are done, not when every thread has looked in: a worker that is off its core delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }
  // Where a thread's share of so many tasks starts.
  static int first_task(int count, int thread, int threads) {
    return static_cast<int>(int64_t{count} * thread / threads);
  }
  // How many jobs have been shared out, each of which ended with a wait for all its tasks.
  uint64_t barriers() const { return jobs_started_; }

  // Calls task(index, thread) for every index below count. Tasks must not throw. A thread that is
  // done then fetches its own entry of `upcoming`, unless that is null, until the next job starts.
  template <class Task>
  void run(int count, const Task& task, const ReadAhead* upcoming = nullptr) {
    auto each = [&](int first, int end, int thread) {
      for (; first < end; ++first) task(first, thread);
    };
    run_claims(count, each, upcoming);
  }

  // The same, with one call of tasks(first, end, thread) for all that a thread claims at once.
  template <class Tasks>
  void run_claims(int count, const Tasks& tasks, const ReadAhead* upcoming) {
    auto call = [](const void* closure, int first, int end, int thread) {
      (*static_cast<const Tasks*>(closure))(first, end, thread);
    };
    run_job({call, &tasks, upcoming}, count);
  }

 private:
  struct Job {
    void (*call)(const void* closure, int first, int end, int thread);
    const void* closure;
    const ReadAhead* upcoming;  // [threads], or null
  };
  struct alignas(8) Range {
    int first;
    int end;
  };
  // The job lies beside the tasks, so that a claim brings both in one cache line.
  struct alignas(kCacheLine) Share {
    std::atomic<Range> unclaimed{};
    Job job{};
  };

  void run_job(Job job, int count);
  void help(int thread, ReadAhead& upcoming);
  void serve(int thread);
  void await_job(uint64_t seen, ReadAhead& upcoming);
  void announce();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kCacheLine) std::atomic<uint64_t> jobs_started_{0};
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

// Work that several tasks of one job need: the first of them does it, and the others wait for that.
class alignas(kCacheLine) Once {
 public:
  template <class Work>
  void operator()(const Work& work) {
    if (state_.load(std::memory_order_acquire) == kDone) return;
    if (State usual = kWaiting; state_.compare_exchange_strong(usual, kRunning)) {
      work();
      return state_.store(kDone, std::memory_order_release);
    }
    for (int spins = 1; state_.load(std::memory_order_acquire) != kDone; ++spins) relax(spins);
  }

 private:
  enum State { kWaiting, kRunning, kDone };
  std::atomic<State> state_{kWaiting};
};

// Tells the last of several tasks that it is the last, and shows it what the others wrote.
class alignas(kCacheLine) Arrivals {
 public:
  bool is_last_of(int tasks) { return count_.fetch_add(1, std::memory_order_acq_rel) + 1 == tasks; }

 private:
  std::atomic<int> count_{0};
};

}  // namespace forerun
