// A softmax over one row of logits, before its division: the best token weighs exactly 1.
//
// A large vocabulary is shared out among the device's threads, in runs of a fixed length whose
// results are combined in order. So no bit depends on the threads.
#pragma once

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "core/device.h"

namespace forerun {

class Softmax {
 public:
  // The caller holds the GIL, so it never waits for the device: if that is busy it works alone.
  Softmax(Device& device, std::span<const float> logits, float temperature)
      : device_(device),
        size_(static_cast<int>(logits.size())),
        turn_(size_ > kRunTokens ? device.try_acquire() : std::unique_lock<std::mutex>()) {
    thread_local std::vector<float> memory;
    memory.resize(logits.size());
    float* out = memory.data();
    values = memory;
    const Kernels& kernels = device.kernels;
    auto largest = [&](int first, int count) { return kernels.maximum(&logits[first], count); };
    for (float own : by_run(largest)) peak = std::max(peak, own);
    total = sum_of_runs([&](int first, int count) {
      return kernels.exponentiate(&logits[first], count, peak, 1 / temperature, out + first);
    });
  }

  // The weight of all the tokens that rank before this one. It never falls with the rank.
  float mass_before(int token) const {
    return sum_of_runs([&](int first, int count) {
      return device_.kernels.mass_before(&values[first], count, values[token], token - first);
    });
  }

  int threads() const { return turn_ ? device_.pool().threads() : 1; }

  // Calls task(index) for every index below count, on those threads.
  template <class Task>
  void each(int count, const Task& task) const {
    if (turn_) return device_.pool().run(count, [&](int index, int) { task(index); });
    for (int index = 0; index < count; ++index) task(index);
  }

  std::span<const float> values;
  float peak = -std::numeric_limits<float>::infinity();
  float total;

 private:
  static constexpr int kRunTokens = 1 << 14;

  template <class Reduce>
  std::vector<float> by_run(const Reduce& reduce) const {
    std::vector<float> results(ceil_div(size_, kRunTokens));
    each(static_cast<int>(results.size()), [&](int run) {
      results[run] = reduce(run * kRunTokens, std::min(kRunTokens, size_ - run * kRunTokens));
    });
    return results;
  }

  template <class Reduce>
  float sum_of_runs(const Reduce& reduce) const {
    float sum = 0;
    for (float own : by_run(reduce)) sum += own;
    return sum;
  }

  Device& device_;
  int size_;
  std::unique_lock<std::mutex> turn_;
};

}  // namespace forerun
