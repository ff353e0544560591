// The adapters' part of some matrix products, which is done inside those products' own job.
//
// A thread that joins the job first takes what is left of the products with A. It then multiplies
// some panels of a base matrix, and adds B's part to those columns while they are in its cache. By
// then the others have finished with A, so there is no barrier and hardly any wait.
//
// Each row has its own adapter or none, and its bits do not depend on the rows beside it.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "core/pass.h"
#include "ops/adapter.h"

namespace forerun {

class LowRankProducts {
 public:
  // A product's row: which row of the pass it is, and its input in floats.
  struct Input {
    int pass_row;
    const float* x;
  };

  explicit LowRankProducts(const Pass& pass) : pass_(pass) {}

  // Call it for each product, in the order of `Products::add`.
  void add(const Matrix& base, int rows, const std::function<Input(int row)>& input_of);
  // Ends the adding. Returns null if no row has anything to add.
  LowRankProducts* start();

  // Any thread of the job may call these two. Each calls the first before the second.
  void multiply_by_a();
  // `out` is the product's first row, and the base has been written to these of its rows and
  // panels.
  void add_b(int product, int first_row, int end_row, int first_panel, int end_panel, float* out,
             size_t stride);

 private:
  struct Row {
    int index;  // in its product
    const float* x;
    const Adapter* adapter;
  };
  // Rows of one product and one adapter, which ascend.
  struct Tile {
    const LowRank* update;
    int first;  // in `rows_`
    int rows;
    size_t sums;  // where its [segments][rows][stride] start in `sums_`

    size_t stride() const { return round_up(update->rank, kOutputUnit); }
  };
  struct Piece {
    int tile;
    int segment;
  };

  void prepare_sums(const Tile& tile, float* prepared) const;

  const Pass& pass_;
  std::vector<Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<int> first_tiles_;  // by product, and then the end
  std::vector<Piece> pieces_;
  size_t sum_count_ = 0;
  std::vector<float> sums_;
  alignas(kCacheLine) std::atomic<size_t> claimed_ = 0;  // pieces
  std::atomic<size_t> finished_ = 0;
};

}  // namespace forerun
