#include "core/thread_pool.h"

#include <chrono>

#include "core/check.h"

namespace forerun {
namespace {

// Long enough to bridge the Python between two passes, short enough that an idle engine sleeps.
constexpr std::chrono::microseconds kSpinTime{1000};
// A few microseconds of spinning between offers of the core to whoever else wants it.
constexpr int kSpinsPerYield = 256;
// No offer is made during the usual waits within a pass, since a background job that takes one
// keeps the core for a whole time slice.
constexpr int kSpinsBeforeYielding = 4096;

void relax(int spins) {
  if (spins >= kSpinsBeforeYielding && spins % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

int checked_thread_count(int threads) {
  check(threads >= 1 && threads <= 1024, "the thread count must be between 1 and 1024");
  return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(checked_thread_count(threads)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run_job(Job job, int count) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) job.call(job.closure, index, 0);
    return;
  }
  job_ = job;
  unfinished_.store(count, std::memory_order_relaxed);
  int start = 0;
  for (int thread = 0; thread < threads(); ++thread) {
    Share& share = shares_[thread];
    share.end = static_cast<int>(int64_t{count} * (thread + 1) / threads());
    share.unclaimed.store(share.end - start, std::memory_order_release);
    start = share.end;
  }
  announce();
  help(0);
  for (int spins = 1; unfinished_.load(std::memory_order_acquire) != 0; ++spins) relax(spins);
}

void ThreadPool::announce() {
  ++jobs_started_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
}

// The job and a share's end are read only after a claim. The job cannot end while this thread
// holds tasks that it has not reported, so a latecomer never sees half of two jobs.
void ThreadPool::help(int thread) {
  int finished = 0;
  for (int turn = 0; turn < threads(); ++turn) {
    Share& share = shares_[(thread + turn) % threads()];
    int left = share.unclaimed.load(std::memory_order_relaxed);
    while (left > 0) {
      if (!share.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
        continue;
      }
      job_.call(job_.closure, share.end - left, thread);
      ++finished;
      --left;
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  while (true) {
    const uint64_t seen = jobs_started_;
    if (stopping_) return;
    help(thread);
    await_job(seen);
  }
}

void ThreadPool::await_job(uint64_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; jobs_started_ == seen; ++spins) {
    relax(spins);
    if (spins % kSpinsPerYield == 0 && std::chrono::steady_clock::now() > deadline) {
      std::unique_lock lock(sleep_mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return jobs_started_ != seen; });
      --sleepers_;
    }
  }
}

}  // namespace forerun
