#include "core/batch.h"

#include <utility>

#include "core/check.h"

namespace forerun {

void Batch::add(const std::vector<int32_t>& new_tokens, int start, std::vector<int32_t> parents,
                BlockTables block_tables, int skipped, StateSlots states) {
  constexpr int kLongest = 1 << 28;
  check(!new_tokens.empty(), "a span needs at least one row");
  check(tokens.size() + new_tokens.size() <= kMostRows, "the spans have too many rows");
  check(start >= 0 && start < kLongest, "a span's start is out of range");
  check(skipped >= 0 && skipped < kLongest, "a span's skipped count is out of range");
  const int count = static_cast<int>(new_tokens.size());
  const int end = start + count;
  check(parents.size() < static_cast<size_t>(end), "a span has more parents than indices");

  // Leading rows that follow their predecessor are trunk, which attention reads in place.
  int trunk = end - static_cast<int>(parents.size());
  auto first_branch = parents.begin();
  while (first_branch != parents.end() && *first_branch == trunk - 1) {
    ++first_branch;
    ++trunk;
  }
  parents.erase(parents.begin(), first_branch);
  check(parents.size() <= kMostBranchRows, "a tree has too many rows beside its trunk");

  std::vector<int32_t> branch_positions;
  auto position = [&](int index) {
    return index < trunk ? index : branch_positions[index - trunk];
  };
  for (int index = trunk; index < end; ++index) {
    const int parent = parents[index - trunk];
    check(parent >= 0 && parent < index, "a row's parent must come before it");
    branch_positions.push_back(position(parent) + 1);
  }

  spans.push_back({rows(), count, start, trunk, std::move(parents), std::move(block_tables),
                   std::move(states)});
  tokens.insert(tokens.end(), new_tokens.begin(), new_tokens.end());
  for (int index = start; index < end; ++index) positions.push_back(position(index) + skipped);
}

}  // namespace forerun
