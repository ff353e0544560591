// Applies the accepted rows of a draft to a sequence's states, from their log.
#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "ops/ops.h"
#include "ops/recurrence_walk.h"

namespace forerun {
namespace {

// The target gets the last of the source's rows and the logged ones. It may be the source.
void shift_rows(const ConvShape& shape, const float* source, float* target,
                std::span<const float* const> logged) {
  const size_t stride = shape.stride();
  for (int kept = 0; kept < shape.rows; ++kept) {
    float* to = target + shape.slot_start + kept * stride;
    const ptrdiff_t from = kept + std::ssize(logged);
    if (from >= shape.rows) {
      std::copy_n(logged[from - shape.rows] + shape.log_start, stride, to);
    } else if (source) {
      std::copy_n(source + shape.slot_start + from * stride, stride, to);
    } else {
      std::fill_n(to, stride, 0.f);
    }
  }
}

}  // namespace

void replay(Device& device, const StateCache& cache, int source, int target,
            std::span<const int32_t> log_rows) {
  if (source != kNoSlot) cache.check_slot(source);
  cache.check_slot(target);
  check(log_rows.size() <= kMostRows, "a replay has too many rows");
  std::vector<const float*> logged;
  for (int32_t row : log_rows) {
    cache.check_log(row, 1);
    logged.push_back(cache.log_row(row));
  }
  if (logged.empty() && source == target) return;

  std::vector<int> parents(logged.size());
  std::iota(parents.begin(), parents.end(), -1);
  const Walk walk(parents, {source, {{static_cast<int>(logged.size()), target}}});

  // A task is one head of a recurrence, or one convolution.
  const StateLayout& layout = cache.layout;
  std::vector<int> first_tasks{0};  // by recurrence, then the convolutions' first
  size_t strip_floats = 0;
  for (const RecurrentShape& shape : layout.recurrences) {
    first_tasks.push_back(first_tasks.back() + shape.heads);
    strip_floats = std::max(strip_floats, shape.strip_floats());
  }
  const auto turn = device.acquire();
  const auto scratch = device.scratch().for_each_thread((walk.strips + 1) * strip_floats);
  const int heads = first_tasks.back();
  device.pool().run(heads + static_cast<int>(layout.convolutions.size()),
                    [&](int task, int thread) {
                      if (task >= heads) {
                        return shift_rows(layout.convolutions[task - heads], cache.slot(source),
                                          cache.slot(target), logged);
                      }
                      const auto first = std::ranges::upper_bound(first_tasks, task) - 1;
                      const RecurrentShape& shape = layout.recurrences[first - first_tasks.begin()];
                      const int head = task - *first;
                      for (const float* row : logged) {
                        prefetch_floats(row + shape.update_start(head + 1), shape.update_floats());
                      }
                      const WithoutDenormals without_denormals;
                      walk_head(device.kernels, cache, shape, walk,
                                {logged.data(), shape.update_start(head), nullptr, 0, 0.f}, head, 0,
                                shape.strips(), scratch[thread]);
                    });
}

}  // namespace forerun
