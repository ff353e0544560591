// The rows of one pass. A prompt chunk, a chain and a tree are all spans.
#pragma once

#include <cstdint>
#include <vector>

namespace forerun {

// With these, no count of tasks and no index into attention's scores overflows an int.
constexpr int kMostRows = 1 << 20;
constexpr int kMostBranchRows = 1 << 14;

// One table of block ids for each group of layers. Blocks behind a window may have any id.
using BlockTables = std::vector<std::vector<int32_t>>;

constexpr int kNoSlot = -1;

struct StateSave {
  int rows;  // the slot gets the states after so many leading rows
  int slot;
};

// Where a span's convolutions and recurrences start from, and what is kept of them.
struct StateSlots {
  int source = kNoSlot;  // kNoSlot starts from zeros
  std::vector<StateSave> saves = {};
  int log = kNoSlot;  // the log row of the first draft: the first row after the last save

  int certain_rows() const { return saves.empty() ? 0 : saves.back().rows; }
};

// Consecutive rows of one sequence. Row i keeps its key and value at index start + i.
//
// Indices below `trunk` form a chain, and there index and position are equal. Each index from
// `trunk` on names its parent, and a row attends to its ancestors and itself.
struct Span {
  int first_row;
  int rows;
  int start;
  int trunk;
  std::vector<int32_t> parents;  // [start + rows - trunk]
  BlockTables block_tables;
  StateSlots states;

  int end() const { return start + rows; }
  int parent(int index) const { return parents[index - trunk]; }
  // A row's parent among the span's own rows, so negative for a parent before the span.
  int parent_row(int row) const {
    return start + row < trunk ? row - 1 : parent(start + row) - start;
  }
};

class Adapter;

struct Batch {
  // `parents` belong to the span's last indices, those of earlier passes included.
  // `skipped` is added to the positions that embeddings and rotations see.
  void add(const std::vector<int32_t>& new_tokens, int start, std::vector<int32_t> parents,
           BlockTables block_tables, int skipped = 0, StateSlots states = {});
  int rows() const { return static_cast<int>(tokens.size()); }

  std::vector<Span> spans;
  std::vector<int32_t> tokens;           // [rows]
  std::vector<int32_t> positions;        // [rows]
  std::vector<const Adapter*> adapters;  // [rows], null for the base model; or empty
};

}  // namespace forerun
