#include "core/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/check.h"

namespace forerun {
namespace {

// Long enough to bridge the Python between two passes, short enough that an idle engine sleeps.
constexpr std::chrono::microseconds kSpinTime{3000};
// A few microseconds of spinning between offers of the core to whoever else wants it.
constexpr int kSpinsPerYield = 256;
// No offer is made during the usual waits within a pass, since a background job that takes one
// keeps the core for a whole time slice.
constexpr int kSpinsBeforeYielding = 4096;

int checked_thread_count(int threads) {
  check(threads >= 1 && threads <= 1024, "the thread count must be between 1 and 1024");
  return threads;
}

}  // namespace

void relax(int spins) {
  if (spins >= kSpinsBeforeYielding && spins % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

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
  if (count <= 1 || workers_.empty()) return job.call(job.closure, 0, count, 0);
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].job = job;
    shares_[thread].unclaimed.store(
        {first_task(count, thread, threads()), first_task(count, thread + 1, threads())},
        std::memory_order_release);
  }
  announce();
  ReadAhead upcoming;
  help(0, upcoming);
  for (int spins = 1; unfinished_.load(std::memory_order_acquire) != 0; ++spins) {
    upcoming.advance();
    relax(spins);
  }
}

void ThreadPool::announce() {
  ++jobs_started_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(sleep_mutex_);
    wake_.notify_all();
  }
}

// A share's job is read only after a claim. The job cannot end while this thread holds tasks that
// it has not reported, so a latecomer never sees half of two jobs.
//
// Claims shrink with what is left: the first ones are few and cheap, and the last end together.
void ThreadPool::help(int thread, ReadAhead& upcoming) {
  int finished = 0;
  const ReadAhead* next = nullptr;
  for (int turn = 0; turn < threads(); ++turn) {
    Share& share = shares_[(thread + turn) % threads()];
    Range left = share.unclaimed.load(std::memory_order_relaxed);
    while (left.first < left.end) {
      const int count = std::max(1, (left.end - left.first) / (2 * threads()));
      const int cut = turn == 0 ? left.first + count : left.end - count;
      const Range front{left.first, cut};
      const Range back{cut, left.end};
      const auto [claim, rest] = turn == 0 ? std::pair(front, back) : std::pair(back, front);
      if (!share.unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire)) continue;
      const Job& job = share.job;
      if (finished == 0 && job.upcoming) {
        next = job.upcoming + thread;
        prefetch_bytes(next, sizeof(ReadAhead));
      }
      job.call(job.closure, claim.first, claim.end, thread);
      finished += count;
      left = rest;
    }
  }
  if (finished == 0) return;
  upcoming = next ? *next : ReadAhead();
  unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  ReadAhead upcoming;
  while (true) {
    const uint64_t seen = jobs_started_;
    if (stopping_) return;
    help(thread, upcoming);
    await_job(seen, upcoming);
  }
}

void ThreadPool::await_job(uint64_t seen, ReadAhead& upcoming) {
  while (jobs_started_ == seen && upcoming.advance()) relax(0);
  if (jobs_started_ != seen) return;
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
