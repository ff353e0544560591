// Paged attention for prompts, chains and trees.
//
// A row's keys are taken in order of position, in fixed segments of absolute positions. Each
// segment gives a partial result, and partials merge in order. So the result does not depend on
// where the keys lie, which rows share the pass, or which thread took which segment.
//
// It is all one job. The first task to need a KV head stores the pass's rows for that head.
#include <algorithm>

#include "core/check.h"
#include "ops/attention_task.h"

namespace forerun {
namespace {

constexpr int kTaskQueries = 24;

// Latent attention has up to 128 query heads on one KV head, which would be one thread's work.
int count_shares(int heads_per_key) {
  for (int heads = kTaskQueries; heads >= kTaskQueries / 3; --heads) {
    if (heads_per_key % heads == 0) return heads_per_key / heads;
  }
  return 1;
}

Reach reach_of(const Span& span, int index, const AttentionOptions& options) {
  check((options.causal && !options.window_from_start) || span.trunk == span.end(),
        "attention within a block needs a span that is a chain");
  Reach reach = Reach::whole(span, index);
  const int window_end = options.window_from_start ? span.start + 1 : reach.end;
  reach.first = std::max(options.first_position, options.window ? window_end - options.window : 0);
  if (!options.causal) reach.in_place = reach.end = span.end();
  check(reach.first < reach.end, "a row lies before the first position that attention reads");
  return reach;
}

struct AttentionOp : AttentionLayer {
  void operator()(const Pass& pass) const;
  void store_rows(const Pass& pass, int head) const;
  std::vector<RowGroup> group_rows(const Pass& pass, const std::vector<Reach>& reaches) const;
  void write_result(const Pass& pass, const RowGroup& group, int head, const Partial& all,
                    int thread) const;
};

void AttentionOp::store_rows(const Pass& pass, int head) const {
  const KvLayout& layout = cache.layout;
  const auto narrow = pass.device.kernels.attention[static_cast<int>(layout.type)].narrow;
  constexpr int kRowsAhead = 8;
  float padded[kLargestHead];
  float rounded[2][kLargestHead];
  std::fill_n(padded, layout.padded_dim, 0.f);
  for (const Span& span : pass.batch.spans) {
    const HeadPages pages = cache.pages(options.layer, head, table_of(span).data());
    for (int row = 0; row < span.rows; ++row) {
      // A key's elements lie in every line of its tile, so the next tile is fetched whole.
      if (row % kKeyTile == 0 && row + kKeyTile < span.rows) {
        uint8_t* tile = pages.key_tile(span.start + row + kKeyTile);
        prefetch_bytes(tile, kKeyTile * layout.slot_bytes);
        if (layout.has_values) prefetch_bytes(pages.values_of(tile), kKeyTile * layout.slot_bytes);
      }
      for (int part = 0; part < layout.parts(); ++part) {
        const Value source = part == 0 ? *keys : *values;
        const int later = std::min(span.first_row + row + kRowsAhead, pass.rows - 1);
        prefetch_floats(pass.row(source, later) + head * layout.head_dim, layout.head_dim);
        const float* from = pass.row(source, span.first_row + row);
        std::copy_n(from + head * layout.head_dim, layout.head_dim, padded);
        narrow(padded, rounded[part], layout.padded_dim);
      }
      pages.write(span.start + row, rounded[0], rounded[1]);
    }
  }
}

std::vector<RowGroup> AttentionOp::group_rows(const Pass& pass,
                                              const std::vector<Reach>& reaches) const {
  const int most_rows = std::max(1, kTaskQueries / heads_per_key);
  std::vector<RowGroup> groups;
  for (const Span& span : pass.batch.spans) {
    const int end_row = span.first_row + span.rows;
    for (int row = span.first_row; row < end_row; row += most_rows) {
      RowGroup group{&span, row, std::min(most_rows, end_row - row), INT32_MAX, INT32_MAX, 0};
      for (const Reach& reach : std::span(&reaches[row], group.rows)) {
        group.first_position = std::min(group.first_position, reach.first);
        group.first_segment = std::min(group.first_segment, reach.first / kSegment);
        group.end_segment = std::max(group.end_segment, ceil_div(reach.end, kSegment));
      }
      groups.push_back(group);
    }
  }
  return groups;
}

void AttentionOp::write_result(const Pass& pass, const RowGroup& group, int head,
                               const Partial& all, int thread) const {
  const int head_dim = cache.layout.head_dim;
  for (int query = 0; query < all.queries; ++query) {
    float* row = pass.row(out, group.first_row + query / heads_per_key);
    const int query_head = head * heads_per_key + query % heads_per_key;
    float* to = row + query_head * head_dim;
    float total = all.totals[query];
    if (!options.sinks.empty()) {
      total +=
          std::exp2(options.sinks[query_head] * std::numbers::log2e_v<float> - all.peaks[query]);
    }
    const float share = 1.f / total;
    for (int d = 0; d < head_dim; ++d) to[d] = all.sums[query * all.dim + d] * share;
  }
  const int width = heads_per_key * head_dim;
  pass.wrote(out, group.rows, {head * width, (head + 1) * width}, thread);
}

void AttentionOp::operator()(const Pass& pass) const {
  check(pass.batch.rows() == pass.rows, "attention needs a span for every row");
  std::vector<Reach> reaches;
  int branches = 0;
  for (const Span& span : pass.batch.spans) {
    check(options.table < std::ssize(span.block_tables), "a span has too few block tables");
    int first = std::min(span.start, span.trunk);
    branches = std::max(branches, span.end() - span.trunk);
    for (int index = span.start; index < span.end(); ++index) {
      reaches.push_back(reach_of(span, index, options));
      first = std::min(first, reaches.back().first);
    }
    cache.check_table(table_of(span), first, span.end());
  }

  const std::vector<RowGroup> groups = group_rows(pass, reaches);
  const int group_count = static_cast<int>(groups.size());
  const int units = group_count * heads();  // ordered [head][group]
  int segments = 0;
  for (const RowGroup& group : groups) {
    segments = std::max(segments, group.end_segment - group.first_segment);
  }

  const int dim = cache.layout.padded_dim;
  const int most_queries = std::max(kTaskQueries, heads_per_key);
  const size_t part_floats = partial_floats(most_queries, dim);
  const size_t floats =
      2 * part_floats + HeadTask::scratch_floats(most_queries, cache.layout, branches);
  const std::vector<float*> scratch = pass.device.scratch().for_each_thread(floats);
  auto partial_at = [&](float* memory, const RowGroup& group) {
    return partial_in(memory, group.rows * heads_per_key, dim);
  };
  std::vector<Once> stores(keys ? cache.layout.heads : 0);
  const auto merge = pass.device.kernels.attention[static_cast<int>(cache.layout.type)].merge;
  auto unit_at = [&](int unit) {
    return AttentionUnit{groups[unit % group_count], unit / group_count};
  };
  auto head_task = [&](int unit, int thread) {
    const int head = unit / group_count / shares;
    if (keys) stores[head]([&] { store_rows(pass, head); });
    return HeadTask(*this, pass, reaches.data(), unit_at(unit), unit_at((unit + 1) % units),
                    scratch[thread] + 2 * part_floats);
  };

  if (segments == 1 || units >= 4 * pass.device.threads) {
    return pass.share(units, [&](int unit, int thread) {
      const RowGroup& group = groups[unit % group_count];
      const Partial all = partial_at(scratch[thread], group);
      const Partial next = partial_at(scratch[thread] + part_floats, group);
      clear(all);
      HeadTask task = head_task(unit, thread);
      for (int segment = group.first_segment; segment < group.end_segment; ++segment) {
        task.attend(segment, next);
        merge(all, next);
      }
      write_result(pass, group, unit / group_count, all, thread);
    });
  }

  // With too few heads to keep the threads busy, they share out the segments. The one that ends a
  // unit's last segment merges them all.
  float* stored = pass.device.scratch().shared.reserve<float>(part_floats * units * segments);
  std::vector<Arrivals> arrivals(units);
  pass.share(units * segments, [&](int task, int thread) {
    const int unit = task / segments;
    const RowGroup& group = groups[unit % group_count];
    const int count = group.end_segment - group.first_segment;
    if (task % segments >= count) return;
    head_task(unit, thread)
        .attend(group.first_segment + task % segments,
                partial_at(stored + task * part_floats, group));
    if (!arrivals[unit].is_last_of(count)) return;
    const Partial all = partial_at(scratch[thread], group);
    clear(all);
    for (int i = 0; i < count; ++i) {
      merge(all, partial_at(stored + (unit * segments + i) * part_floats, group));
    }
    write_result(pass, group, unit / group_count, all, thread);
  });
}

}  // namespace

Value attention(Program& program, Value queries, std::optional<Value> keys,
                std::optional<Value> values, KvCache cache, AttentionOptions options,
                std::optional<ChosenGroups> chosen) {
  const int key_width = cache.layout.heads * cache.layout.head_dim;
  check(values.has_value() == (keys && cache.layout.has_values),
        "keys and values go together, unless the cache has no values");
  check((!keys || keys->width == key_width) && (!values || values->width == key_width),
        "keys and values must be as wide as the cache's heads");
  check(queries.width % key_width == 0 && queries.width / key_width <= kLargestHead,
        "query heads must be a multiple of the KV heads");
  check(options.layer >= 0 && options.layer < cache.layout.layers, "the cache has no such layer");
  check(options.table >= 0, "a block table's number cannot be negative");
  check(options.window >= 0 && options.first_position >= 0, "a window cannot be negative");
  check(options.sinks.empty() || std::ssize(options.sinks) * cache.layout.head_dim == queries.width,
        "each query head needs one sink");
  check(!chosen ||
            (chosen->first_position == options.first_position && !options.window && options.causal),
        "sparse attention is causal, has no window, and starts where its groups do");
  const int heads_per_key = queries.width / key_width;
  const int shares = count_shares(heads_per_key);
  const Value out = program.new_value(queries.width);
  const std::vector<Value> reads{queries, keys.value_or(queries), values.value_or(queries),
                                 chosen ? chosen->numbers : queries};
  program.append("attention", reads, {out},
                 AttentionOp{{queries, keys, values, chosen, out, cache, options, shares,
                              heads_per_key / shares}},
                 {.reports_columns = true});
  return out;
}

}  // namespace forerun
