#include "ops/low_rank_products.h"

#include <algorithm>

namespace forerun {

void LowRankProducts::add(const Matrix& base, int rows,
                          const std::function<Input(int row)>& input_of) {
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
    for (int at = first; at < end; at += adapter->kernel.most_rows) {
      const Tile tile{update, at, std::min(adapter->kernel.most_rows, end - at), sum_count_};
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
  alignas(kCacheLine) float prepared[kMostTileRows * kRankSegment];
  while (claimed_.load(std::memory_order_relaxed) < pieces_.size()) {
    const size_t index = claimed_.fetch_add(1, std::memory_order_relaxed);
    if (index >= pieces_.size()) break;
    const auto [number, segment] = pieces_[index];
    const Tile& tile = tiles_[number];
    const Factor& a = tile.update->a[segment];
    for (int row = 0; row < tile.rows; ++row) {
      a.prepare(rows_[tile.first + row].x + segment * kRankSegment, row, tile.rows, prepared);
    }
    float* sums = &sums_[tile.sums + segment * tile.rows * tile.stride()];
    a.multiply(prepared, tile.rows, 0, a.panels(), sums, tile.stride());
    finished_.fetch_add(1, std::memory_order_release);
  }
}

// The segments are added in their order.
void LowRankProducts::prepare_sums(const Tile& tile, float* prepared) const {
  const LowRank& update = *tile.update;
  for (int row = 0; row < tile.rows; ++row) {
    float total[kLargestRank];
    const float* sums = &sums_[tile.sums + row * tile.stride()];
    std::copy_n(sums, update.rank, total);
    for (size_t segment = 1; segment < update.a.size(); ++segment) {
      sums += tile.rows * tile.stride();
      for (int i = 0; i < update.rank; ++i) total[i] += sums[i];
    }
    update.b.prepare(total, row, tile.rows, prepared);
  }
}

void LowRankProducts::add_b(int product, int first_row, int end_row, int first_panel, int end_panel,
                            float* out, size_t stride) {
  constexpr int kPanelsAtOnce = 16;
  constexpr int kColumns = kPanelsAtOnce * kPanel;
  alignas(kCacheLine) float prepared[kMostTileRows * kLargestRank];
  alignas(kCacheLine) float results[kMostTileRows * kColumns];
  for (int number = first_tiles_[product]; number < first_tiles_[product + 1]; ++number) {
    const Tile& tile = tiles_[number];
    const Row* rows = &rows_[tile.first];
    if (rows[0].index >= end_row || rows[tile.rows - 1].index < first_row) continue;
    for (int spins = 1; finished_.load(std::memory_order_acquire) < pieces_.size(); ++spins) {
      relax(spins);
    }
    prepare_sums(tile, prepared);
    const Factor& b = tile.update->b;
    for (int panel = first_panel; panel < std::min(end_panel, b.panels()); panel += kPanelsAtOnce) {
      const int end = std::min({panel + kPanelsAtOnce, end_panel, b.panels()});
      b.multiply(prepared, tile.rows, panel, end, results, kColumns);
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
