// One thread's piece of attention: a few rows against one KV head, a segment at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/ops.h"

namespace forerun {

constexpr int kSegment = 256;
// A tile's 16 scores may hang over either end of the range that is asked for.
constexpr int kScoreStride = kSegment + 2 * kKeyTile;
// Prefetches run this many tiles of 16 keys or values ahead of the reads.
constexpr int kTilesAhead = 4;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// What one row attends to: positions [first, end). Below `in_place`, position equals index.
struct Reach {
  // The row at this index, and all its ancestors.
  static Reach whole(const Span& span, int index) {
    std::vector<int> branch;
    for (; index >= span.trunk; index = span.parent(index)) branch.push_back(index);
    std::reverse(branch.begin(), branch.end());
    const int end = index + 1 + static_cast<int>(branch.size());
    return {0, index + 1, end, std::move(branch)};
  }

  int first;
  int in_place;
  int end;
  std::vector<int> branch;  // the indices of positions [in_place, end)
};

// Rows of one span that share their reads of the cache.
struct RowGroup {
  const Span* span;
  int first_row;  // in the batch
  int rows;
  int first_position;  // that any of them reads; earlier blocks may have been freed
  int first_segment;
  int end_segment;
};

// An unnormalized softmax-weighted sum for each query of a task, over one or more segments.
struct Partial {
  static size_t floats(int queries, int dim) { return round_up(queries * (dim + 2), kKeyTile); }
  Partial(float* memory, int queries, int dim)
      : queries(queries),
        dim(dim),
        sums(memory),
        peaks(sums + queries * dim),
        totals(peaks + queries) {}

  void clear() const {
    std::fill_n(sums, queries * dim, 0.f);
    std::fill_n(peaks, queries, kNoScore);
    std::fill_n(totals, queries, 0.f);
  }

  void merge(const Partial& next) const {
    for (int query = 0; query < queries; ++query) {
      if (next.peaks[query] == kNoScore) continue;
      const float peak = std::max(peaks[query], next.peaks[query]);
      const float own = peaks[query] == kNoScore ? 0.f : std::exp(peaks[query] - peak);
      const float other = std::exp(next.peaks[query] - peak);
      for (int i = query * dim; i < (query + 1) * dim; ++i) {
        sums[i] = sums[i] * own + next.sums[i] * other;
      }
      totals[query] = totals[query] * own + next.totals[query] * other;
      peaks[query] = peak;
    }
  }

  int queries;
  int dim;
  float* sums;    // [queries][dim]
  float* peaks;   // [queries], the largest score
  float* totals;  // [queries], the sum of exp(score - peak)
};

struct AttentionLayer {
  Value queries;
  std::optional<Value> keys;
  std::optional<Value> values;
  std::optional<ChosenGroups> chosen;
  Value out;
  KvCache cache;
  AttentionOptions options;
  // A KV head with very many query heads counts as several, each with an equal share of them.
  int shares;
  int heads_per_key;  // in one share

  int heads() const { return cache.layout.heads * shares; }

  const std::vector<int32_t>& table_of(const Span& span) const {
    return span.block_tables[options.table];
  }
};

// One group of rows against one KV head. Queries are ordered [row][head of the group].
class HeadTask {
 public:
  static size_t scratch_floats(int queries, const KvLayout& layout, int branches) {
    const int width = layout.padded_dim + kScoreStride + branches + 2 * kKeyTile;
    return copied_floats(layout) + size_t{1} * queries * width;
  }

  HeadTask(const AttentionLayer& layer, const Pass& pass, const RowGroup& group,
           const Reach* reaches, int head, float* scratch)
      : layer_(layer),
        pass_(pass),
        kernels_(pass.device.kernels),
        kernel_(kernels_.attention[static_cast<int>(layer.cache.layout.type)]),
        span_(*group.span),
        reaches_(reaches + group.first_row, group.rows),
        pages_(pages_of(head)),
        next_head_pages_(pages_of((head + 1) % layer.heads())),
        group_(group),
        dim_(layer.cache.layout.padded_dim),
        query_count_(group.rows * layer.heads_per_key),
        copied_keys_(reinterpret_cast<uint8_t*>(scratch)),
        queries_(scratch + copied_floats(layer.cache.layout)),
        scores_(queries_ + query_count_ * dim_ + kKeyTile),
        branch_scores_(scores_ + query_count_ * kScoreStride),
        branch_stride_(span_.end() - span_.trunk + 2 * kKeyTile) {
    const int head_dim = layer.cache.layout.head_dim;
    const int width = layer.heads_per_key * head_dim;
    const float scale = layer.options.scale;
    for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
      prefetch_floats(pass.row(layer.queries, row) + head * width, width);
      prefetch_floats(pass.row(layer.out, row) + head * width, width);
    }
    float* to = queries_;
    for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
      const float* from = pass.row(layer.queries, row) + head * width;
      for (int i = 0; i < layer.heads_per_key; ++i, from += head_dim, to += dim_) {
        std::transform(from, from + head_dim, to, [=](float value) { return value * scale; });
        std::fill(to + head_dim, to + dim_, 0.f);
      }
    }
  }

  void attend(int segment, const Partial& partial) {
    start_ = segment * kSegment;
    // Positions that any row reads in place, and those that all of them do.
    int any_first = start_ + kSegment;
    int any_end = start_;
    int all_first = start_;
    int all_end = start_ + kSegment;
    for (const Reach& reach : reaches_) {
      any_first = std::min(any_first, clip(reach.first));
      any_end = std::max(any_end, clip(reach.in_place));
      all_first = std::max(all_first, clip(reach.first));
      all_end = std::min(all_end, clip(reach.in_place));
    }
    if (all_first >= all_end) all_first = all_end = start_;

    partial.clear();
    const int tile_count = list_tiles(any_first, any_end);
    kernel_.score(queries_, query_count_, dim_, tiles_, tile_count, scores_, kScoreStride);
    if (!layer_.cache.layout.has_values) {
      for (const KeyTile& tile : std::span(tiles_, tile_count)) {
        pages_.tile_as_values(static_cast<const uint8_t*>(tile.keys), copied_key(tile.column));
      }
    }
    for (int row = 0; row < std::ssize(reaches_); ++row) {
      weigh(row, partial);
      mix_row(row, clip(reaches_[row].first), all_first, partial);
    }
    kernel_.mix(scores_ + all_first - start_, kScoreStride, query_count_, dim_,
                values_ + all_first - start_,
                layer_.cache.layout.has_values ? upcoming_ + all_first - start_ : nullptr,
                all_end - all_first, partial.sums);
    for (int row = 0; row < std::ssize(reaches_); ++row) {
      const Reach& reach = reaches_[row];
      mix_row(row, std::max(all_end, clip(reach.first)), clip(reach.end), partial);
    }
  }

 private:
  // Where the keys are the values, a segment's keys are copied into the layout of values. Tiles
  // overhang as their scores do, and one more slot takes a branch's keys in turn.
  static constexpr int kBranchColumn = kScoreStride - kKeyTile;
  static size_t copied_floats(const KvLayout& layout) {
    return layout.has_values ? 0 : (kScoreStride + kKeyTile) * layout.slot_bytes / sizeof(float);
  }
  uint8_t* copied_key(int column) const {
    return copied_keys_ + (column + kKeyTile) * layer_.cache.layout.slot_bytes;
  }

  int clip(int position) const { return std::clamp(position, start_, start_ + kSegment); }

  HeadPages pages_of(int head) const {
    return layer_.cache.pages(layer_.options.layer, head / layer_.shares,
                              layer_.table_of(span_).data());
  }

  // Fills tiles_, values_ and upcoming_ for indices [first, end), and returns the tile count.
  // Memory is read in this order: their keys, their values, then the keys of the next segment or
  // head. Prefetches follow that order, so that memory keeps busy from each part into the next.
  int list_tiles(int first, int end) {
    uint8_t* order[2 * kSegment + kTilesAhead];
    int count = 0;
    for (int index = first; index < end; index += pages_.rest_of_tile(index), ++count) {
      order[count] = pages_.key_tile(index);
      tiles_[count].column = index - pages_.key_lane(index) - start_;
    }
    const KvLayout& layout = layer_.cache.layout;
    for (int tile = 0; tile < count && layout.has_values; ++tile) {
      order[count + tile] = pages_.values_of(order[tile]);
    }
    const bool is_last = start_ + kSegment >= group_.end_segment * kSegment;
    const HeadPages& next = is_last ? next_head_pages_ : pages_;
    int index = is_last ? group_.first_position : start_ + kSegment;
    for (int tile = 0; tile < kTilesAhead; ++tile, index += kKeyTile) {
      order[layout.parts() * count + tile] = next.key_tile(std::min(index, span_.end() - 1));
    }

    const size_t slot_bytes = layout.slot_bytes;
    for (int tile = 0; tile < count; ++tile) {
      tiles_[tile].keys = order[tile];
      tiles_[tile].upcoming = order[tile + kTilesAhead];
      const int column = tiles_[tile].column;
      const int lanes = (tile + 1 < count ? tiles_[tile + 1].column : end - start_) - column;
      for (int lane = std::max(0, -column); lane < lanes; ++lane) {
        if (!layout.has_values) {
          values_[column + lane] = copied_key(column + lane);
          continue;
        }
        values_[column + lane] = order[count + tile] + lane * slot_bytes;
        upcoming_[column + lane] = order[count + tile + kTilesAhead] + lane * slot_bytes;
      }
    }
    return count;
  }

  void score_branches() {
    for (int index = span_.trunk; index < span_.end(); index += pages_.rest_of_tile(index)) {
      const uint8_t* keys = pages_.key_tile(index);
      const KeyTile tile{keys, index - pages_.key_lane(index) - span_.trunk, keys};
      kernel_.score(queries_, query_count_, dim_, &tile, 1, branch_scores_, branch_stride_);
    }
    branches_scored_ = true;
  }

  // Puts the scores of the row's branch at their positions, and turns its scores into weights.
  void weigh(int row, const Partial& partial) {
    const Reach& reach = reaches_[row];
    const int first = clip(reach.first);
    const int end = clip(reach.end);
    if (first >= end) return;
    const int first_branch = std::max(first, reach.in_place);
    if (first_branch < end && !branches_scored_) score_branches();
    for (int query = row * layer_.heads_per_key; query < (row + 1) * layer_.heads_per_key;
         ++query) {
      float* scores = scores_ + query * kScoreStride + first - start_;
      for (int position = first_branch; position < end; ++position) {
        const int column = reach.branch[position - reach.in_place] - span_.trunk;
        scores[position - first] = branch_scores_[query * branch_stride_ + column];
      }
      const int count = end - first;
      if (layer_.options.softcap != 0) cap(scores, count);
      if (layer_.chosen) hide_unchosen(row, first, end, scores);
      const float peak = kernels_.maximum(scores, count);
      partial.peaks[query] = peak;
      const float shift = peak == kNoScore ? 0.f : peak;  // a whole segment may be hidden
      partial.totals[query] = kernels_.exponentiate(scores, count, shift, 1.f, scores);
    }
  }

  // `scores` are those of positions [first, end).
  void hide_unchosen(int row, int first, int end, float* scores) const {
    const auto& [numbers, size, origin] = *layer_.chosen;
    const int whole = layer_.chosen->whole_before(reaches_[row].end);
    if (whole <= numbers.width) return;
    first -= origin;
    end -= origin;
    const std::span<const float> chosen(pass_.row(numbers, group_.first_row + row), numbers.width);
    auto next = std::lower_bound(chosen.begin(), chosen.end(), static_cast<float>(first / size));
    for (int group = first / size; group < whole && group * size < end; ++group) {
      if (next != chosen.end() && *next == static_cast<float>(group)) {
        ++next;
        continue;
      }
      const int from = std::max(first, group * size);
      std::fill_n(scores + from - first, std::min(end, (group + 1) * size) - from, kNoScore);
    }
  }

  void cap(float* scores, int count) const {
    for (int i = 0; i < count; ++i) scores[i] /= layer_.options.softcap;
    kernels_.activate(Activation::tanh, scores, nullptr, count, scores);
    for (int i = 0; i < count; ++i) scores[i] *= layer_.options.softcap;
  }

  // Adds the values at positions [first, end) that this row reads without the others.
  void mix_row(int row, int first, int end, const Partial& partial) const {
    const Reach& reach = reaches_[row];
    end = std::min(end, reach.end);
    if (first >= end) return;
    const int query = row * layer_.heads_per_key;
    auto mix = [&](int position, const void* const* values, int count) {
      kernel_.mix(scores_ + query * kScoreStride + position - start_, kScoreStride,
                  layer_.heads_per_key, dim_, values, nullptr, count, partial.sums + query * dim_);
    };
    if (!layer_.cache.layout.has_values) {
      const int first_branch = std::clamp(reach.in_place, first, end);
      mix(first, values_ + first - start_, first_branch - first);
      const void* copied = copied_key(kBranchColumn);
      for (int position = first_branch; position < end; ++position) {
        pages_.key_as_value(reach.branch[position - reach.in_place], copied_key(kBranchColumn));
        mix(position, &copied, 1);
      }
      return;
    }
    const void* values[kSegment];
    for (int position = first; position < end; ++position) {
      values[position - first] = position < reach.in_place
                                     ? values_[position - start_]
                                     : pages_.value(reach.branch[position - reach.in_place]);
    }
    mix(first, values, end - first);
  }

  const AttentionLayer& layer_;
  const Pass& pass_;
  const Kernels& kernels_;
  const AttentionKernel& kernel_;
  const Span& span_;
  std::span<const Reach> reaches_;
  HeadPages pages_;
  HeadPages next_head_pages_;
  const RowGroup& group_;
  int dim_;
  int query_count_;
  uint8_t* copied_keys_;
  float* queries_;        // [query][dim], scaled
  float* scores_;         // [query][position - start_], then the weights
  float* branch_scores_;  // [query][index - trunk]
  int branch_stride_;
  bool branches_scored_ = false;
  int start_ = 0;  // the segment's first position
  KeyTile tiles_[kSegment];
  const void* values_[kSegment];    // by position - start_
  const void* upcoming_[kSegment];  // what to prefetch beside each value
};

}  // namespace forerun
