// Paged attention for prompts, chains and trees.
//
// A row's keys are taken in order of position, in fixed segments of absolute positions. Each
// segment gives a partial result, and partials merge in order. So the result does not depend on
// where the keys lie, which rows share the pass, or which thread took which segment.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/ops.h"

namespace forerun {
namespace {

constexpr int kSegment = 256;
// A tile's 16 scores may hang over either end of the range that is asked for.
constexpr int kScoreStride = kSegment + 2 * kKeyTile;
constexpr int kTaskQueries = 24;
// Prefetches run this many tiles of 16 keys or values ahead of the reads.
constexpr int kTilesAhead = 4;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// One head's part of a long prompt's rows lies in pieces too far apart for the hardware to foresee.
void prefetch_floats(const float* from, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(float)) prefetch(from + i);
}

// What one row attends to: positions [first, end). Below `in_place`, position equals index.
struct Reach {
  int first;
  int in_place;
  int end;
  std::vector<int> branch;  // the indices of positions [in_place, end)
};

Reach reach_of(const Span& span, int index, const AttentionOptions& options) {
  std::vector<int> branch;
  for (; index >= span.trunk; index = span.parent(index)) branch.push_back(index);
  std::reverse(branch.begin(), branch.end());
  const int end = index + 1 + static_cast<int>(branch.size());
  const int first = std::max(options.first_position, options.window ? end - options.window : 0);
  check(first < end, "a row lies before the first position that attention reads");
  return {first, index + 1, end, std::move(branch)};
}

// Rows of one span that share their reads of the cache.
struct RowGroup {
  const Span* span;
  int first_row;  // in the batch
  int rows;
  int first_segment;
  int end_segment;
};

// An unnormalised softmax-weighted sum for each query of a task, over one or more segments.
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

struct AttentionOp {
  Value queries;
  Value keys;
  Value values;
  Value out;
  KvCache cache;
  AttentionOptions options;
  int heads_per_key;

  void operator()(const Pass& pass) const;
  void store_rows(const Pass& pass) const;
  std::vector<RowGroup> group_rows(const Pass& pass, const std::vector<Reach>& reaches) const;
  void write_result(const Pass& pass, const RowGroup& group, int head, const Partial& all) const;
};

// One group of rows against one KV head. Queries are ordered [row][head of the group].
class HeadTask {
 public:
  static size_t scratch_floats(int queries, int dim, int branches) {
    return size_t{1} * queries * (dim + kScoreStride + branches + 2 * kKeyTile);
  }

  HeadTask(const AttentionOp& op, const Pass& pass, const RowGroup& group, const Reach* reaches,
           int head, float* scratch)
      : op_(op),
        kernels_(pass.device.kernels),
        kernel_(kernels_.attention[static_cast<int>(op.cache.layout.type)]),
        span_(*group.span),
        reaches_(reaches + group.first_row, group.rows),
        pages_(pages_of(head)),
        next_head_pages_(pages_of((head + 1) % op.cache.layout.heads)),
        group_(group),
        dim_(op.cache.layout.padded_dim),
        query_count_(group.rows * op.heads_per_key),
        queries_(scratch),
        scores_(queries_ + query_count_ * dim_ + kKeyTile),
        branch_scores_(scores_ + query_count_ * kScoreStride),
        branch_stride_(span_.end() - span_.trunk + 2 * kKeyTile) {
    const int head_dim = op.cache.layout.head_dim;
    const int width = op.heads_per_key * head_dim;
    const float scale = op.options.scale;
    for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
      prefetch_floats(pass.row(op.queries, row) + head * width, width);
      prefetch_floats(pass.row(op.out, row) + head * width, width);
    }
    float* to = queries_;
    for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
      const float* from = pass.row(op.queries, row) + head * width;
      for (int i = 0; i < op.heads_per_key; ++i, from += head_dim, to += dim_) {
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
    for (int row = 0; row < std::ssize(reaches_); ++row) {
      weigh(row, partial);
      mix_row(row, clip(reaches_[row].first), all_first, partial);
    }
    kernel_.mix(scores_ + all_first - start_, kScoreStride, query_count_, dim_,
                values_ + all_first - start_, upcoming_ + all_first - start_, all_end - all_first,
                partial.sums);
    for (int row = 0; row < std::ssize(reaches_); ++row) {
      const Reach& reach = reaches_[row];
      mix_row(row, std::max(all_end, clip(reach.first)), clip(reach.end), partial);
    }
  }

 private:
  int clip(int position) const { return std::clamp(position, start_, start_ + kSegment); }

  HeadPages pages_of(int head) const {
    return op_.cache.pages(op_.options.layer, head, span_.block_table.data());
  }

  // Fills tiles_, values_ and upcoming_ for indices [first, end), and returns the tile count.
  // Memory is read in this order: their keys, their values, then the keys of the next segment or
  // head. Prefetches follow that order, so that memory keeps busy from each part into the next.
  int list_tiles(int first, int end) {
    const uint8_t* order[2 * kSegment + kTilesAhead];
    int count = 0;
    for (int index = first; index < end; index += pages_.rest_of_tile(index), ++count) {
      order[count] = pages_.key_tile(index);
      tiles_[count].column = index - pages_.key_lane(index) - start_;
    }
    for (int tile = 0; tile < count; ++tile) order[count + tile] = pages_.values_of(order[tile]);
    const bool is_last = start_ + kSegment >= group_.end_segment * kSegment;
    const HeadPages& next = is_last ? next_head_pages_ : pages_;
    int index = is_last ? group_.first_segment * kSegment : start_ + kSegment;
    for (int tile = 0; tile < kTilesAhead; ++tile, index += kKeyTile) {
      order[2 * count + tile] = next.key_tile(std::min(index, span_.end() - 1));
    }

    const size_t slot_bytes = op_.cache.layout.slot_bytes;
    for (int tile = 0; tile < count; ++tile) {
      tiles_[tile].keys = order[tile];
      tiles_[tile].upcoming = order[tile + kTilesAhead];
      const int column = tiles_[tile].column;
      const int lanes = (tile + 1 < count ? tiles_[tile + 1].column : end - start_) - column;
      for (int lane = std::max(0, -column); lane < lanes; ++lane) {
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
    for (int query = row * op_.heads_per_key; query < (row + 1) * op_.heads_per_key; ++query) {
      float* scores = scores_ + query * kScoreStride + first - start_;
      for (int position = first_branch; position < end; ++position) {
        const int column = reach.branch[position - reach.in_place] - span_.trunk;
        scores[position - first] = branch_scores_[query * branch_stride_ + column];
      }
      const int count = end - first;
      if (op_.options.softcap != 0) cap(scores, count);
      const float peak = kernels_.maximum(scores, count);
      partial.peaks[query] = peak;
      partial.totals[query] = kernels_.exponentiate(scores, count, peak, 1.f, scores);
    }
  }

  void cap(float* scores, int count) const {
    for (int i = 0; i < count; ++i) scores[i] /= op_.options.softcap;
    kernels_.activate(Activation::tanh, scores, nullptr, count, scores);
    for (int i = 0; i < count; ++i) scores[i] *= op_.options.softcap;
  }

  // Adds the values at positions [first, end) that this row reads without the others.
  void mix_row(int row, int first, int end, const Partial& partial) const {
    const Reach& reach = reaches_[row];
    end = std::min(end, reach.end);
    if (first >= end) return;
    const void* values[kSegment];
    for (int position = first; position < end; ++position) {
      values[position - first] = position < reach.in_place
                                     ? values_[position - start_]
                                     : pages_.value(reach.branch[position - reach.in_place]);
    }
    const int query = row * op_.heads_per_key;
    kernel_.mix(scores_ + query * kScoreStride + first - start_, kScoreStride, op_.heads_per_key,
                dim_, values, nullptr, end - first, partial.sums + query * dim_);
  }

  const AttentionOp& op_;
  const Kernels& kernels_;
  const AttentionKernel& kernel_;
  const Span& span_;
  std::span<const Reach> reaches_;
  HeadPages pages_;
  HeadPages next_head_pages_;
  const RowGroup& group_;
  int dim_;
  int query_count_;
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

void AttentionOp::store_rows(const Pass& pass) const {
  const KvLayout& layout = cache.layout;
  const auto narrow = pass.device.kernels.attention[static_cast<int>(layout.type)].narrow;
  constexpr int kRowsAhead = 4;
  auto store_head = [&](int head, int) {
    float padded[kLargestHead];
    float rounded[2][kLargestHead];
    std::fill_n(padded, layout.padded_dim, 0.f);
    for (const Span& span : pass.batch.spans) {
      const HeadPages pages = cache.pages(options.layer, head, span.block_table.data());
      for (int row = 0; row < span.rows; ++row) {
        for (int part = 0; part < 2; ++part) {
          const Value source = part == 0 ? keys : values;
          const int later = std::min(span.first_row + row + kRowsAhead, pass.rows - 1);
          prefetch_floats(pass.row(source, later) + head * layout.head_dim, layout.head_dim);
          const float* from = pass.row(source, span.first_row + row);
          std::copy_n(from + head * layout.head_dim, layout.head_dim, padded);
          narrow(padded, rounded[part], layout.padded_dim);
        }
        pages.write(span.start + row, rounded[0], rounded[1]);
      }
    }
  };
  pass.device.pool().run(layout.heads, store_head);
}

std::vector<RowGroup> AttentionOp::group_rows(const Pass& pass,
                                              const std::vector<Reach>& reaches) const {
  const int most_rows = std::max(1, kTaskQueries / heads_per_key);
  std::vector<RowGroup> groups;
  for (const Span& span : pass.batch.spans) {
    const int end_row = span.first_row + span.rows;
    for (int row = span.first_row; row < end_row; row += most_rows) {
      RowGroup group{&span, row, std::min(most_rows, end_row - row), INT32_MAX, 0};
      for (const Reach& reach : std::span(&reaches[row], group.rows)) {
        group.first_segment = std::min(group.first_segment, reach.first / kSegment);
        group.end_segment = std::max(group.end_segment, ceil_div(reach.end, kSegment));
      }
      groups.push_back(group);
    }
  }
  return groups;
}

void AttentionOp::write_result(const Pass& pass, const RowGroup& group, int head,
                               const Partial& all) const {
  const int head_dim = cache.layout.head_dim;
  for (int query = 0; query < all.queries; ++query) {
    float* row = pass.row(out, group.first_row + query / heads_per_key);
    float* to = row + (head * heads_per_key + query % heads_per_key) * head_dim;
    const float share = 1.f / all.totals[query];
    for (int d = 0; d < head_dim; ++d) to[d] = all.sums[query * all.dim + d] * share;
  }
}

void AttentionOp::operator()(const Pass& pass) const {
  check(pass.batch.rows() == pass.rows, "attention needs a span for every row");
  std::vector<Reach> reaches;
  int branches = 0;
  for (const Span& span : pass.batch.spans) {
    cache.check_table(span.block_table, span.end());
    branches = std::max(branches, span.end() - span.trunk);
    for (int index = span.start; index < span.end(); ++index) {
      reaches.push_back(reach_of(span, index, options));
    }
  }
  store_rows(pass);

  const std::vector<RowGroup> groups = group_rows(pass, reaches);
  const int group_count = static_cast<int>(groups.size());
  const int units = group_count * cache.layout.heads;  // ordered [head][group]
  int segments = 0;
  for (const RowGroup& group : groups) {
    segments = std::max(segments, group.end_segment - group.first_segment);
  }

  const int dim = cache.layout.padded_dim;
  const int most_queries = std::max(kTaskQueries, heads_per_key);
  const size_t partial_floats = Partial::floats(most_queries, dim);
  const size_t floats = 2 * partial_floats + HeadTask::scratch_floats(most_queries, dim, branches);
  std::vector<float*> scratch;
  for (Buffer& buffer : pass.device.thread_scratch) {
    scratch.push_back(buffer.reserve<float>(floats));
  }
  auto partial_at = [&](float* memory, const RowGroup& group) {
    return Partial(memory, group.rows * heads_per_key, dim);
  };
  auto head_task = [&](int unit, int thread) {
    return HeadTask(*this, pass, groups[unit % group_count], reaches.data(), unit / group_count,
                    scratch[thread] + 2 * partial_floats);
  };

  // With too few heads to keep the threads busy, they share out the segments first.
  ThreadPool& pool = pass.device.pool();
  const bool split = segments > 1 && units < 4 * pool.threads();
  float* stored = nullptr;  // [unit][segment] partials
  if (split) {
    stored = pass.device.shared_scratch.reserve<float>(partial_floats * units * segments);
    pool.run(units * segments, [&](int task, int thread) {
      const RowGroup& group = groups[task / segments % group_count];
      const int segment = group.first_segment + task % segments;
      if (segment >= group.end_segment) return;
      const Partial partial = partial_at(stored + task * partial_floats, group);
      head_task(task / segments, thread).attend(segment, partial);
    });
  }
  pool.run(units, [&](int unit, int thread) {
    const RowGroup& group = groups[unit % group_count];
    const Partial all = partial_at(scratch[thread], group);
    all.clear();
    if (split) {
      for (int i = 0; i < group.end_segment - group.first_segment; ++i) {
        all.merge(partial_at(stored + (unit * segments + i) * partial_floats, group));
      }
    } else {
      const Partial next = partial_at(scratch[thread] + partial_floats, group);
      HeadTask task = head_task(unit, thread);
      for (int segment = group.first_segment; segment < group.end_segment; ++segment) {
        task.attend(segment, next);
        all.merge(next);
      }
    }
    write_result(pass, group, unit / group_count, all);
  });
}

}  // namespace

Value attention(Program& program, Value queries, Value keys, Value values, KvCache cache,
                AttentionOptions options) {
  const int key_width = cache.layout.heads * cache.layout.head_dim;
  check(keys.width == key_width && values.width == key_width,
        "keys and values must be as wide as the cache's heads");
  check(queries.width % key_width == 0 && queries.width / key_width <= kLargestHead,
        "query heads must be a multiple of the KV heads");
  check(options.layer >= 0 && options.layer < cache.layout.layers, "the cache has no such layer");
  check(options.window >= 0 && options.first_position >= 0, "a window cannot be negative");
  const Value out = program.new_value(queries.width);
  program.append(
      "attention", {queries, keys, values}, {out},
      AttentionOp{queries, keys, values, out, cache, options, queries.width / key_width});
  return out;
}

}  // namespace forerun
