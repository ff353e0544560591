// Matrix products, any number of which share one job of the threads.
#pragma once

#include <algorithm>
#include <vector>

#include "ops/low_rank_products.h"
#include "ops/ops.h"

namespace forerun {

// Rows split evenly over the fewest tiles that hold them.
struct Tiling {
  Tiling(int rows, int most_rows) : rows(rows), tiles(ceil_div(rows, most_rows)) {}
  int start(int tile) const { return static_cast<int>(int64_t{rows} * tile / tiles); }
  int size(int tile) const { return start(tile + 1) - start(tile); }
  int tile_of(int row) const { return static_cast<int>((int64_t{row + 1} * tiles - 1) / rows); }

  int rows;
  int tiles;
};

// A layer with the kernel that multiplies it.
struct PlannedLinear {
  PlannedLinear(const Kernels& kernels, Linear layer, int inputs, bool exact);

  // Whether rows that were prepared for one of the two serve the other.
  bool shares_input_with(const PlannedLinear& other) const;
  // Adds the weights that are read first from this panel on, up to so many bytes.
  void add_reads(int panel, size_t bytes, ReadAhead& reads) const;
  int block_tasks() const { return ceil_div(tile_panels, task_panels); }
  int out_stride() const { return round_up(matrix.layout.outputs, kOutputUnit); }

  Matrix matrix;
  std::vector<float> bias;  // [out_stride], or empty
  const MatmulKernel* kernel;
  size_t row_bytes;  // of one prepared row
  int tile_panels;   // the panels that a tile can be given
  int task_panels;   // how many of those one task takes
  int block_tiles;   // the most tiles of rows that meet a panel in turn
};

// Rows of activations in the form that a layer's kernel reads.
struct PreparedRows {
  PreparedRows(const PlannedLinear& layer, int rows, uint8_t* memory)
      : layer(&layer), tiling(rows, layer.kernel->most_rows), memory(memory) {}

  void fill(int row, const float* from) const;
  // Only these columns of the row at `from`, which start at a multiple of kEpilogueColumns. A
  // matrix with a permutation needs them all.
  void fill(int row, const float* from, Columns columns) const;

  const PlannedLinear* layer;
  Tiling tiling;
  uint8_t* memory;  // [rows] of row_bytes, in which a tile's rows are interleaved
};

class Products {
 public:
  explicit Products(size_t expected) { products_.reserve(expected); }

  // Whole units of outputs are written, so each row of `out` needs the layer's `out_stride`.
  // If `out` is a value's memory, the pass is told of the columns as they are written.
  void add(const PlannedLinear& layer, const PreparedRows& rows, float* out, size_t stride,
           const Value* value = nullptr);
  // Whether they have so few outputs and weights that a short pass keeps them to one thread.
  bool are_narrow() const { return outputs_ <= 256 && bytes_ <= 1 << 20; }
  // By thread, what it will read first of those that were added.
  std::vector<ReadAhead> first_reads(int threads) const;
  void run(const Pass& pass, LowRankProducts* adapted = nullptr) const;

 private:
  struct Product {
    const PlannedLinear* layer;
    PreparedRows rows;
    float* out;
    size_t stride;
    const Value* value;
    Tiling blocks;  // of tiles
    int block_tasks;
    int first_task;

    void multiply(int panel, int first_tile, int tiles) const;
  };

  // Some panels of one product against one block of its rows.
  struct Task {
    const Product* product;
    int block;
    int first_panel;
    int end_panel;
  };

  // Two alike, such as a gate and its values, take turns. One thread then has the same columns of
  // both.
  bool take_turns() const { return products_.size() == 2 && 2 * products_[1].first_task == tasks_; }
  Task task_at(int index) const;
  void finish(const Pass& pass, LowRankProducts* adapted, const Task& task, int thread) const;
  void run_tasks(const Pass& pass, LowRankProducts* adapted, int first, int end, int thread) const;

  std::vector<Product> products_;
  int tasks_ = 0;
  int64_t outputs_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace forerun
