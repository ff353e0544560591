#include "ops/low_rank_products.h"

#include <algorithm>
#include <utility>

#include "core/prefetch.h"

namespace forerun {
namespace {

constexpr size_t kAheadBytes = 4096;
constexpr int kTileRows = 12;

// Rows as `Factor::multiply` takes them. A lone one stays where it is.
class GatheredRows {
 public:
  template <class RowAt>
  const float* gather(int rows, int width, const RowAt& row_at) {
    if (rows == 1) return row_at(0);
    for (int row = 0; row < rows; ++row) std::copy_n(row_at(row), width, memory_[row]);
    return memory_[0];
  }

 private:
  alignas(kCacheLine) float memory_[kTileRows][kQueryStride];
};

}  // namespace

void LowRankProducts::add(const Matrix& base, int rows,
                          const std::function<Input(int row)>& input_of) {
  if (first_tiles_.empty()) {  // enough for most short passes, which then never reallocate
    constexpr int kUsual = 16;
    first_tiles_.reserve(kUsual);
    rows_.reserve(kUsual);
    tiles_.reserve(kUsual);
    pieces_.reserve(kUsual);
  }
  first_tiles_.push_back(static_cast<int>(tiles_.size()));
  int first = static_cast<int>(rows_.size());
  for (int row = 0; row < rows; ++row) {
    const auto [pass_row, x] = input_of(row);
    if (const Adapter* own = pass_.batch.adapters[pass_row]) rows_.push_back({row, x, own});
  }
  std::ranges::sort(rows_.begin() + first, rows_.end(), {}, [](const Row& row) {
    return std::pair(reinterpret_cast<uintptr_t>(row.adapter), row.index);
  });
  for (int end = first; end < std::ssize(rows_); first = end) {
    const Adapter* adapter = rows_[first].adapter;
    while (end < std::ssize(rows_) && rows_[end].adapter == adapter) ++end;
    const LowRank* update = adapter->find(base);
    if (!update) continue;
    pass_.counts.weight_bytes += update->bytes;
    for (int at = first; at < end; at += kTileRows) {
      const Tile tile{update, at, std::min(kTileRows, end - at), sum_count_};
      for (int segment = 0; segment < std::ssize(update->a); ++segment) {
        pieces_.push_back({static_cast<int>(tiles_.size()), segment});
      }
      sum_count_ += update->a.size() * tile.rows * tile.stride();
      tiles_.push_back(tile);
    }
  }
}

LowRankProducts* LowRankProducts::start() {
  if (tiles_.empty()) return nullptr;
  first_tiles_.push_back(static_cast<int>(tiles_.size()));
  sums_.resize(sum_count_);
  return this;
}

void LowRankProducts::multiply_by_a() {
  GatheredRows gathered;
  while (claimed_.load(std::memory_order_relaxed) < pieces_.size()) {
    const size_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
    if (index >= pieces_.size()) break;
    const Tile& tile = tiles_[pieces_[index].tile];
    const int segment = pieces_[index].segment;
    const Factor& a = tile.update->a[segment];
    a.fetch(0, 1, kAheadBytes);
    const float* x = gathered.gather(tile.rows, a.inputs(), [&](int row) {
      return rows_[tile.first + row].x + segment * kRankSegment;
    });
    prefetch_bytes(x, a.inputs() * sizeof(float));  // another core may have written it
    for (int panel = 0; panel < a.panels(); panel += Factor::kMostPanels) {
      a.multiply(x, tile.rows, panel, std::min(panel + Factor::kMostPanels, a.panels()),
                 sums_of(tile, segment) + panel * kPanel, tile.stride(),
                 a.panel(panel) + kAheadBytes);
    }
    if (finished_.fetch_add(1, std::memory_order_acq_rel) + 1 < pieces_.size()) continue;
    for (const Tile& each : tiles_) add_segments(each);
    is_ready_.store(true, std::memory_order_release);
  }
}

float* LowRankProducts::sums_of(const Tile& tile, size_t segment) {
  return &sums_[tile.sums + segment * tile.rows * tile.stride()];
}

void LowRankProducts::add_segments(const Tile& tile) {
  for (size_t segment = 1; segment < tile.update->a.size(); ++segment) {
    pass_.device.kernels.add_scaled(sums_of(tile, segment), 1, tile.rows * tile.stride(),
                                    sums_of(tile, 0));
  }
}

void LowRankProducts::fetch_b(int product, int first_panel, int end_panel) const {
  const LowRank* last = nullptr;
  for (int number = first_tiles_[product]; number < first_tiles_[product + 1]; ++number) {
    const LowRank* update = tiles_[number].update;
    if (std::exchange(last, update) != update) update->b.fetch(first_panel, end_panel, kAheadBytes);
  }
}

void LowRankProducts::add_b(int product, int first_row, int end_row, int first_panel, int end_panel,
                            float* out, size_t stride, const uint8_t* upcoming) {
  constexpr int kColumns = Factor::kMostPanels * kPanel;
  GatheredRows gathered;
  alignas(kCacheLine) float results[kTileRows * kColumns];
  for (int number = first_tiles_[product]; number < first_tiles_[product + 1]; ++number) {
    const Tile& tile = tiles_[number];
    const Row* rows = &rows_[tile.first];
    if (rows[0].index >= end_row || rows[tile.rows - 1].index < first_row) continue;
    for (int spins = 1; !is_ready_.load(std::memory_order_acquire); ++spins) relax(spins);
    const Factor& b = tile.update->b;
    const float* x = gathered.gather(
        tile.rows, b.inputs(), [&](int row) { return sums_of(tile, 0) + row * tile.stride(); });
    const int last = std::min(end_panel, b.panels());
    for (int panel = first_panel; panel < last; panel += Factor::kMostPanels) {
      const int end = std::min(panel + Factor::kMostPanels, last);
      b.multiply(x, tile.rows, panel, end, results, kColumns, upcoming);
      for (int row = 0; row < tile.rows; ++row) {
        if (rows[row].index < first_row || rows[row].index >= end_row) continue;
        pass_.device.kernels.add_scaled(results + row * kColumns, tile.update->scale,
                                        (end - panel) * kPanel,
                                        out + rows[row].index * stride + panel * kPanel);
      }
    }
  }
}

}  // namespace forerun
