#include "ops/recurrence_walk.h"

#include <algorithm>
#include <utility>

namespace forerun {

Walk::Walk(std::span<const int> parents, const StateSlots& slots)
    : source(slots.source), steps(parents.size()) {
  struct Node {
    int size = 1;  // with all below it
    int heaviest = 0;
    int place = -1;  // among the steps
    int taken = 1;   // the places from there on that have been given out
    int strip = kNone;
  };
  const int rows = static_cast<int>(parents.size());
  std::vector<Node> nodes(rows + 1);  // the source, then the rows
  auto parent_of = [&](int node) -> Node& { return nodes[std::max(parents[node - 1] + 1, 0)]; };
  for (int node = rows; node > 0; --node) {
    Node& parent = parent_of(node);
    parent.size += nodes[node].size;
    if (!parent.heaviest || nodes[node].size > nodes[parent.heaviest].size) parent.heaviest = node;
  }
  for (int node = 1; node <= rows; ++node) {
    Node& own = nodes[node];
    Node& parent = parent_of(node);
    const bool is_last = parent.heaviest == node;
    own.place = parent.place + (is_last ? parent.size - own.size : parent.taken);
    if (!is_last) parent.taken += own.size;
    own.strip = std::max(parent.strip + !is_last, 0);
    const bool follows_parent = own.place > 0 && own.place == parent.place + 1;
    steps[own.place] = {node - 1, parent.strip, own.size > 1 ? own.strip : kNone, follows_parent};
    strips = std::max(strips, own.strip + 1);
    recalls += !follows_parent;
  }
  for (StateSave save : slots.saves) {
    int& holder = save.rows == 0 ? source : steps[nodes[save.rows].place].save;
    if (save.rows > 0 && holder == kNoSlot) {
      holder = save.slot;
    } else if (holder != save.slot) {
      copies.push_back({holder, save.slot});
    }
  }
}

#if defined(__x86_64__)
WithoutDenormals::WithoutDenormals() : control_(__builtin_ia32_stmxcsr()) {
  __builtin_ia32_ldmxcsr(control_ | 0x8040);  // FTZ and DAZ
}
WithoutDenormals::~WithoutDenormals() { __builtin_ia32_ldmxcsr(control_); }
#elif defined(__aarch64__)
WithoutDenormals::WithoutDenormals() {
  __asm__ volatile("mrs %0, fpcr" : "=r"(control_));
  __asm__ volatile("msr fpcr, %0" : : "r"(control_ | 1 << 24) : "memory");  // FZ
}
WithoutDenormals::~WithoutDenormals() {
  __asm__ volatile("msr fpcr, %0" : : "r"(control_) : "memory");
}
#else
WithoutDenormals::WithoutDenormals() = default;
WithoutDenormals::~WithoutDenormals() = default;
#endif

void walk_head(const Kernels& kernels, const StateCache& cache, const RecurrentShape& shape,
               const Walk& walk, const HeadRows& rows, int head, int first_strip, int end_strip,
               float* scratch) {
  const size_t floats = shape.strip_floats();
  float* zeros = scratch + walk.strips * floats;
  if (walk.source == kNoSlot) std::fill_n(zeros, floats, 0.f);
  alignas(kCacheLine) float recalled[kStrip];
  auto update_of = [&](const Walk::Step& step) {
    return rows.updates[step.row] + rows.update_offset;
  };

  // The sweeps over one strip share the prefetching of the next, so memory is never idle.
  const int sweeps = static_cast<int>(walk.steps.size()) + (shape.delta_rule ? walk.recalls : 0);
  StripStep task{};
  task.key_dim = shape.key_dim;
  task.recalled = shape.delta_rule ? recalled : nullptr;
  task.skip = rows.skip;
  task.to_first_level = prefers_first_level();
  task.upcoming_stride = walk.source == kNoSlot ? 0 : kStrip * sizeof(float) / std::max(sweeps, 1);
  auto sweep = [&](void (*kernel)(const StripStep&)) {
    kernel(task);
    task.upcoming += task.upcoming_stride * shape.key_dim;
  };

  for (int strip = first_strip; strip < end_strip; ++strip) {
    auto in_slot = [&](int slot) {
      return slot == kNoSlot ? zeros : cache.slot(slot) + shape.strip_start(head, strip);
    };
    task.columns = std::min(kStrip, shape.value_dim - strip * kStrip);
    task.upcoming = reinterpret_cast<const char*>(in_slot(walk.source) + floats);
    for (const Walk::Step& step : walk.steps) {
      const float* update = update_of(step);
      const bool has_children = step.to != Walk::kNone;
      task.from = step.from == Walk::kNone ? in_slot(walk.source) : scratch + step.from * floats;
      task.to = has_children ? scratch + step.to * floats : nullptr;
      task.save = step.save == kNoSlot ? nullptr : in_slot(step.save);
      // A replay in place has just read these lines, so they are in the cache.
      if (task.save && step.save == walk.source) task.to = std::exchange(task.save, nullptr);
      task.value = update + strip * kStrip;
      task.key = update + shape.key_start();
      task.decay = update[shape.decay_start()];
      task.gain = update[shape.decay_start() + 1];
      task.next_key =
          shape.delta_rule && has_children ? update_of((&step)[1]) + shape.key_start() : nullptr;
      if (rows.out) {
        task.query = update + shape.update_floats();
        task.out = rows.out + step.row * rows.out_stride + strip * kStrip;
        prefetch_floats(task.out, task.columns);
      }
      if (shape.delta_rule && !step.follows_parent) sweep(kernels.recall);
      sweep(kernels.advance);
    }
    for (Walk::Copy copy : walk.copies) std::copy_n(in_slot(copy.from), floats, in_slot(copy.to));
  }
  finish_saves();
}

}  // namespace forerun
