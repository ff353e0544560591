#include "core/epilogue.h"

#include <algorithm>
#include <utility>

namespace forerun {

void Epilogue::add(std::vector<Value> sources, int group, Work work) {
  const int groups = ceil_div(sources[0].width, group);
  branches_.push_back({std::move(sources), group, counters_, std::move(work)});
  counters_ += groups;
}

void Epilogue::wrote(const Pass& pass, Value value, int rows, Columns columns, int thread) const {
  Counter* counters = pass.device.scratch().counters.data<Counter>();
  for (const Branch& branch : branches_) {
    for (const Value& source : branch.sources) {
      if (source.id != value.id) continue;
      const int shift = value.first_column - source.first_column;
      const int end = std::min(columns.end + shift, source.width);
      for (int first = std::max(columns.first + shift, 0); first < end;) {
        const int index = first / branch.group;
        const Columns group{index * branch.group,
                            std::min((index + 1) * branch.group, source.width)};
        const int64_t written = int64_t{rows} * (std::min(end, group.end) - first);
        int64_t* count = &counters[branch.first_counter + index].floats;
        if (__atomic_add_fetch(count, written, __ATOMIC_ACQ_REL) ==
            std::ssize(branch.sources) * pass.rows * group.count()) {
          __atomic_store_n(count, 0, __ATOMIC_RELAXED);
          branch.work(pass.on_thread(thread), group);
        }
        first = group.end;
      }
    }
  }
}

void Pass::wrote(Value value, int row_count, Columns columns, int thread) const {
  if (epilogue) epilogue->wrote(*this, value, row_count, columns, thread);
}

}  // namespace forerun
