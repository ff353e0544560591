// One thread's piece of attention: a few rows against one KV head, a segment at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/ops.h"

namespace forerun {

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

constexpr size_t partial_floats(int queries, int dim) {
  return queries * dim + 2 * round_up(queries, kKeyTile);
}

inline Partial partial_in(float* memory, int queries, int dim) {
  float* peaks = memory + queries * dim;
  return {queries, dim, memory, peaks, peaks + round_up(queries, kKeyTile)};
}

// Makes it the partial of no positions.
inline void clear(const Partial& partial) {
  std::fill_n(partial.sums, partial.queries * partial.dim, 0.f);
  std::fill(partial.peaks, partial.totals, kNoScore);
  std::fill_n(partial.totals, partial.totals - partial.peaks, 0.f);
}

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
  HeadPages pages_of(const Span& span, int head) const {
    return cache.pages(options.layer, head / shares, table_of(span).data());
  }
};

// The work that is merged into one result.
struct AttentionUnit {
  const RowGroup& group;
  int head;
};

// One group of rows against one KV head. Queries are ordered [row][head of the group].
class HeadTask {
 public:
  static size_t scratch_floats(int queries, const KvLayout& layout, int branches) {
    const int width = kQueryStride + kScoreStride + branches + 2 * kKeyTile;
    return copied_floats(layout) + kKeyTile + size_t{1} * queries * width;
  }

  // `next` is the unit that this thread is likely to take after this one.
  HeadTask(const AttentionLayer& layer, const Pass& pass, const Reach* reaches, AttentionUnit unit,
           AttentionUnit next, float* scratch)
      : layer_(layer),
        pass_(pass),
        kernel_(pass.device.kernels.attention[static_cast<int>(layer.cache.layout.type)]),
        group_(unit.group),
        span_(*group_.span),
        reaches_(reaches + group_.first_row, group_.rows),
        pages_(layer.pages_of(span_, unit.head)),
        next_(next),
        dim_(layer.cache.layout.padded_dim),
        query_count_(group_.rows * layer.heads_per_key),
        copied_keys_(reinterpret_cast<uint8_t*>(scratch)),
        queries_(scratch + copied_floats(layer.cache.layout)),
        scores_(queries_ + query_count_ * kQueryStride + kKeyTile),
        branch_scores_(scores_ + query_count_ * kScoreStride),
        branch_stride_(span_.end() - span_.trunk + 2 * kKeyTile) {
    const int head_dim = layer.cache.layout.head_dim;
    const int width = layer.heads_per_key * head_dim;
    const float scale = layer.options.scale * std::numbers::log2e_v<float>;
    float* to = queries_;
    for (int row = group_.first_row; row < group_.first_row + group_.rows; ++row) {
      const float* from = pass.row(layer.queries, row) + unit.head * width;
      for (int i = 0; i < layer.heads_per_key; ++i, from += head_dim, to += kQueryStride) {
        std::transform(from, from + head_dim, to, [=](float value) { return value * scale; });
        std::fill(to + head_dim, to + dim_, 0.f);
      }
      prefetch_floats(pass.row(layer.out, row) + unit.head * width, width);
    }
    for (int row = 0; row < next.group.rows; ++row) {
      prefetch_floats(pass.row(layer.queries, next.group.first_row + row) + next.head * width,
                      width);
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

    clear(partial);
    list_tiles(any_first, any_end);
    kernel_.score(queries_, query_count_, dim_, keys_, tile_count_, scores_, kScoreStride);
    if (!layer_.cache.layout.has_values) {
      for (const KvTile& tile : std::span(keys_, tile_count_)) {
        pages_.tile_as_values(static_cast<const uint8_t*>(tile.data), copied_key(tile.column));
      }
    }
    if (all_end - all_first == kSegment && !layer_.chosen && layer_.options.softcap == 0) {
      kernel_.weigh(scores_, query_count_, kSegment, partial.peaks, partial.totals);
      return mix_in_place(0, query_count_, all_first, all_end, partial);
    }
    for (int row = 0; row < std::ssize(reaches_); ++row) weigh(row, partial);
    for (int row = 0; row < std::ssize(reaches_); ++row) {
      mix_row(row, clip(reaches_[row].first), all_first, partial);
    }
    mix_in_place(0, query_count_, all_first, all_end, partial);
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

  // Lists the tiles of indices [first, end). Their values are prefetched while their keys are
  // scored, and the keys of the next segment or unit while the values are mixed.
  void list_tiles(int first, int end) {
    const bool has_values = layer_.cache.layout.has_values;
    int count = 0;
    pages_.each_tile(first, end, [&](uint8_t* keys, int index, int end_index) {
      const int column = index - start_;
      const uint8_t* values = has_values ? pages_.values_of(keys) : copied_key(column);
      keys_[count] = {keys, column, end_index - start_, values};
      values_[count++] = {values, column, end_index - start_, values};
    });
    tile_count_ = count;

    const bool is_last = start_ + kSegment >= group_.end_segment * kSegment;
    const Span& span = is_last ? *next_.group.span : span_;
    const int next = is_last ? next_.group.first_position : start_ + kSegment;
    int tile = 0;
    (is_last ? layer_.pages_of(span, next_.head) : pages_)
        .each_tile(next, std::min(next + kSegment, span.end()), [&](uint8_t* keys, int, int) {
          if (tile < count) values_[tile++].upcoming = keys;
        });
  }

  void score_branches() {
    pages_.each_tile(span_.trunk, span_.end(), [&](const uint8_t* keys, int index, int end) {
      const KvTile tile{keys, index - span_.trunk, end - span_.trunk, keys};
      kernel_.score(queries_, query_count_, dim_, &tile, 1, branch_scores_, branch_stride_);
    });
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
    const int first_query = row * layer_.heads_per_key;
    for (int query = first_query; query < first_query + layer_.heads_per_key; ++query) {
      float* scores = scores_ + query * kScoreStride + first - start_;
      for (int position = first_branch; position < end; ++position) {
        const int column = reach.branch[position - reach.in_place] - span_.trunk;
        scores[position - first] = branch_scores_[query * branch_stride_ + column];
      }
      if (layer_.options.softcap != 0) cap(scores, end - first);
      if (layer_.chosen) hide_unchosen(row, first, end, scores);
    }
    kernel_.weigh(scores_ + first_query * kScoreStride + first - start_, layer_.heads_per_key,
                  end - first, partial.peaks + first_query, partial.totals + first_query);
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
    const float limit = layer_.options.softcap * std::numbers::log2e_v<float>;
    for (int i = 0; i < count; ++i) scores[i] /= limit;
    pass_.device.kernels.activate(Activation::tanh, scores, nullptr, count, scores);
    for (int i = 0; i < count; ++i) scores[i] *= limit;
  }

  // Adds the values of these tiles at positions [first, end), for `count` queries.
  void mix(int query, int count, std::span<const KvTile> tiles, int first, int end,
           const Partial& partial) const {
    kernel_.mix(scores_ + query * kScoreStride, count, dim_, tiles.data(),
                static_cast<int>(tiles.size()), first - start_, end - start_,
                partial.sums + query * dim_);
  }

  void mix_in_place(int query, int count, int first, int end, const Partial& partial) const {
    if (first >= end) return;
    const KvTile* last = values_ + tile_count_;
    while (last[-1].column >= end - start_) --last;
    const KvTile* from = std::ranges::upper_bound(values_, last, first - start_, {}, &KvTile::end);
    mix(query, count, {from, last}, first, end, partial);
  }

  // Adds the values at positions [first, end) that this row reads without the others.
  void mix_row(int row, int first, int end, const Partial& partial) const {
    const Reach& reach = reaches_[row];
    end = std::min(end, reach.end);
    if (first >= end) return;
    const int count = layer_.heads_per_key;
    const int first_branch = std::clamp(reach.in_place, first, end);
    mix_in_place(row * count, count, first, first_branch, partial);
    for (int position = first_branch; position < end; ++position) {
      const int index = reach.branch[position - reach.in_place];
      const bool has_values = layer_.cache.layout.has_values;
      uint8_t* value = has_values ? pages_.value(index) : copied_key(kBranchColumn);
      if (!has_values) pages_.key_as_value(index, value);
      const KvTile tile{value, position - start_, position - start_ + 1, value};
      mix(row * count, count, {&tile, 1}, position, position + 1, partial);
    }
  }

  const AttentionLayer& layer_;
  const Pass& pass_;
  const AttentionKernel& kernel_;
  const RowGroup& group_;
  const Span& span_;
  std::span<const Reach> reaches_;
  HeadPages pages_;
  AttentionUnit next_;
  int dim_;
  int query_count_;
  uint8_t* copied_keys_;
  float* queries_;        // [query][kQueryStride], scaled
  float* scores_;         // [query][position - start_], then the weights
  float* branch_scores_;  // [query][index - trunk]
  int branch_stride_;
  bool branches_scored_ = false;
  int start_ = 0;  // the segment's first position
  int tile_count_ = 0;
  KvTile keys_[kSegment];  // a block may be as short as one position
  KvTile values_[kSegment];
};

}  // namespace forerun
