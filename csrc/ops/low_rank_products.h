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

  // Any thread of the job may call these three. Each calls the first before the last.
  void multiply_by_a();
  // B's panels are too few at a time to make a stream, so they are fetched beside the base's.
  void fetch_b(int product, int first_panel, int end_panel) const;
  // `out` is the product's first row, and the base has been written to these of its rows and
  // panels.
  // The weights from `upcoming` on are prefetched, so that memory is not idle meanwhile.
  void add_b(int product, int first_row, int end_row, int first_panel, int end_panel, float* out,
             size_t stride, const uint8_t* upcoming);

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

    int stride() const { return round_up(update->rank, kPanel); }
  };
  struct Piece {
    int tile;
    int segment;
  };

  float* sums_of(const Tile& tile, size_t segment);
  void add_segments(const Tile& tile);

  const Pass& pass_;
  std::vector<Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<int> first_tiles_;  // by product, and then the end
  std::vector<Piece> pieces_;
  size_t sum_count_ = 0;
  std::vector<float> sums_;
  alignas(kCacheLine) std::atomic<size_t> claimed_ = 0;  // pieces
  std::atomic<size_t> finished_ = 0;
  alignas(kCacheLine) std::atomic<bool> is_ready_ =
      false;  // each tile's first segment holds the sum of all
};

}  // namespace forerun
