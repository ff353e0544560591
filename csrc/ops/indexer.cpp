// The indexer of sparse attention: it scores groups of positions, and chooses the best.
//
// A key's score does not depend on its place in a tile, so a row chooses alike in any pass.
#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "ops/attention_task.h"

namespace forerun {
namespace {

// Chooses for one row at a time. It takes all its memory at the start, since tasks must not throw.
class GroupChooser {
 public:
  GroupChooser(const AttentionKernel& kernel, const KvLayout& layout, int heads, int most_groups)
      : kernel_(kernel),
        layout_(layout),
        heads_(heads),
        queries_(heads * kQueryStride),
        scores_(heads * kStride),
        totals_(most_groups),
        order_(most_groups) {}

  void score(const float* queries, const HeadPages& pages, const Reach& reach,
             const ChosenGroups& groups) {
    for (int head = 0; head < heads_; ++head, queries += layout_.head_dim) {
      std::copy_n(queries, layout_.head_dim, &queries_[head * kQueryStride]);
    }
    groups_ = 0;
    for (int position = groups.first_position + groups.size - 1; position < reach.end;
         position += groups.size) {
      const int index =
          position < reach.in_place ? position : reach.branch[position - reach.in_place];
      const uint8_t* keys = pages.key_tile(index);
      if (!tile_count_ || tiles_[tile_count_ - 1].data != keys) {
        if (tile_count_ == kTiles) score_tiles();
        tiles_[tile_count_] = {keys, tile_count_ * kKeyTile, (tile_count_ + 1) * kKeyTile, keys};
        ++tile_count_;
      }
      columns_[column_count_++] = tiles_[tile_count_ - 1].column + pages.key_lane(index);
    }
    score_tiles();
  }

  // Writes the best groups' numbers in ascending order. Of two that tie, the earlier is better.
  void write_best(int count, float* out) {
    const auto first = order_.begin();
    std::iota(first, first + groups_, 0);
    std::nth_element(first, first + count, first + groups_, [&](int a, int b) {
      return totals_[a] != totals_[b] ? totals_[a] > totals_[b] : a < b;
    });
    std::sort(first, first + count);
    std::copy_n(first, count, out);
  }

 private:
  static constexpr int kTiles = 16;
  static constexpr int kStride = kTiles * kKeyTile;

  void score_tiles() {
    kernel_.score(queries_.data(), heads_, layout_.padded_dim, tiles_, tile_count_, scores_.data(),
                  kStride);
    for (int column : std::span(columns_, column_count_)) {
      float total = 0;  // never NaN, which could not be sorted: max then gives its first argument
      for (int head = 0; head < heads_; ++head) {
        total += std::max(0.f, scores_[head * kStride + column]);
      }
      totals_[groups_++] = total;
    }
    tile_count_ = column_count_ = 0;
  }

  const AttentionKernel& kernel_;
  const KvLayout& layout_;
  int heads_;
  std::vector<float> queries_;  // [head][kQueryStride]
  std::vector<float> scores_;   // [head][column]
  std::vector<float> totals_;   // by group
  std::vector<int> order_;
  int groups_ = 0;  // scored so far
  // The tiles that wait to be scored, and the columns of the groups' keys in them.
  KvTile tiles_[kTiles] = {};
  int columns_[kStride] = {};
  int tile_count_ = 0;
  int column_count_ = 0;
};

struct IndexerOp {
  Value queries;
  Value keys;
  ChosenGroups out;
  KvCache cache;
  int layer;
  int table;

  HeadPages pages_of(const Span& span) const {
    return cache.pages(layer, 0, span.block_tables[table].data());
  }

  void operator()(const Pass& pass) const {
    check(pass.batch.rows() == pass.rows, "an indexer needs a span for every row");
    const AttentionKernel& kernel =
        pass.device.kernels.attention[static_cast<int>(cache.layout.type)];
    std::vector<const Span*> spans;  // by row
    std::vector<Reach> reaches;
    int most_groups = 0;
    for (const Span& span : pass.batch.spans) {
      check(table < std::ssize(span.block_tables), "a span has too few block tables");
      check(span.end() / out.size <= 1 << 24, "a float cannot number so many groups");
      cache.check_table(span.block_tables[table], 0, span.end());
      spans.insert(spans.end(), span.rows, &span);
      for (int index = span.start; index < span.end(); ++index) {
        reaches.push_back(Reach::whole(span, index));
        most_groups = std::max(most_groups, out.whole_before(reaches.back().end));
      }
    }

    float padded[kLargestHead] = {};
    float rounded[kLargestHead];
    for (int row = 0; row < pass.rows; ++row) {
      std::copy_n(pass.row(keys, row), keys.width, padded);
      kernel.narrow(padded, rounded, cache.layout.padded_dim);
      const Span& span = *spans[row];
      pages_of(span).write(span.start + row - span.first_row, rounded, nullptr);
    }
    const int count = out.numbers.width;
    if (most_groups <= count) return;
    std::vector choosers(
        pass.device.threads,
        GroupChooser(kernel, cache.layout, queries.width / keys.width, most_groups));
    pass.share(pass.rows, [&](int row, int thread) {
      if (out.whole_before(reaches[row].end) <= count) return;
      choosers[thread].score(pass.row(queries, row), pages_of(*spans[row]), reaches[row], out);
      choosers[thread].write_best(count, pass.row(out.numbers, row));
    });
  }
};

}  // namespace

ChosenGroups choose_groups(Program& program, Value queries, Value keys, KvCache cache, int layer,
                           int table, int size, int count, int first_position) {
  const KvLayout& layout = cache.layout;
  check(layout.heads == 1 && !layout.has_values, "an indexer keeps one head, without values");
  check(keys.width == layout.head_dim && queries.width % keys.width == 0 &&
            queries.width / keys.width <= kLargestHead,
        "index queries and keys must be whole heads of the cache's size");
  check(layer >= 0 && layer < layout.layers, "the cache has no such layer");
  check(table >= 0, "a block table's number cannot be negative");
  check(size >= 1 && size <= kLargestHead && count >= 1, "an indexer needs some groups to choose");
  check(first_position >= 0, "a position cannot be negative");
  const ChosenGroups out{program.new_value(count), size, first_position};
  program.append("indexer", {queries, keys}, {out.numbers},
                 IndexerOp{queries, keys, out, cache, layer, table});
  return out;
}

}  // namespace forerun
