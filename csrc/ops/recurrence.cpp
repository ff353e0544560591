// Gated DeltaNet and Mamba-2, token by token for prompts, chains and trees alike.
//
// A task takes one head of one span. It reads the head's state once and writes it once for each
// save, however many rows there are.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"
#include "ops/recurrence_walk.h"

namespace forerun {
namespace {

constexpr float kLengthEpsilon = 1e-6f;

float softplus(float x) { return x > 20.f ? x : std::log1p(std::exp(x)); }

struct RecurrenceOp {
  void operator()(const Pass& pass) const;
  void prepare(const Pass& pass, const Span& span, int head, float* records) const;
  void log(const Kernels& kernels, const Span& span, int head, const float* records) const;

  // A row's update, then its query.
  size_t record_floats() const {
    return shape.update_floats() + round_up(shape.key_dim, kLineFloats);
  }

  RecurrenceInputs in;
  Value out;
  StateCache cache;
  RecurrentShape shape;
  RecurrenceOptions options;
  int key_heads;
  // With these gains, a norm by the mean square gives the delta rule's lengths.
  std::vector<float> key_gain;
  std::vector<float> query_gain;
};

void RecurrenceOp::prepare(const Pass& pass, const Span& span, int head, float* records) const {
  constexpr int kRowsAhead = 8;
  const int key_head = options.tiled ? head % key_heads : head / (shape.heads / key_heads);
  auto take = [&](Value value, int row, int own_head, int dim) {
    const int later = std::min(row + kRowsAhead, pass.rows - 1);
    prefetch_floats(pass.row(value, later) + own_head * dim, dim);
    return pass.row(value, row) + own_head * dim;
  };
  auto put = [&](const float* from, const std::vector<float>& gain, float* to) {
    if (!shape.delta_rule) return void(std::copy_n(from, shape.key_dim, to));
    pass.device.kernels.normalize(from, shape.key_dim, kLengthEpsilon / shape.key_dim, false,
                                  gain.data(), nullptr, to);
  };
  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    float* record = records + (row - span.first_row) * record_floats();
    std::copy_n(take(in.values, row, head, shape.value_dim), shape.value_dim, record);
    std::fill(record + shape.value_dim, record + shape.key_start(), 0.f);
    put(take(in.keys, row, key_head, shape.key_dim), key_gain, record + shape.key_start());
    put(take(in.queries, row, key_head, shape.key_dim), query_gain, record + shape.update_floats());
    const float step = std::clamp(softplus(pass.row(in.steps, row)[head] + options.step_bias[head]),
                                  options.least_step, options.most_step);
    record[shape.decay_start()] = std::exp(options.rates[head] * step);
    record[shape.decay_start() + 1] =
        shape.delta_rule ? 1.f / (1.f + std::exp(-pass.row(*in.betas, row)[head])) : step;
  }
}

void RecurrenceOp::log(const Kernels& kernels, const Span& span, int head,
                       const float* records) const {
  if (span.states.log == kNoSlot) return;
  const int certain = span.states.certain_rows();
  for (int row = certain; row < span.rows; ++row) {
    kernels.copy_past_caches(
        records + row * record_floats(), shape.update_floats(),
        cache.log_row(span.states.log + row - certain) + shape.update_start(head));
  }
}

void RecurrenceOp::operator()(const Pass& pass) const {
  check(pass.batch.rows() == pass.rows, "a recurrence needs a span for every row");
  cache.check_spans(pass.batch);
  std::vector<Walk> walks;
  std::vector<int> parents;
  int most_rows = 0;
  int most_strips = 0;
  for (const Span& span : pass.batch.spans) {
    parents.resize(span.rows);
    for (int row = 0; row < span.rows; ++row) parents[row] = span.parent_row(row);
    most_strips = std::max(most_strips, walks.emplace_back(parents, span.states).strips);
    most_rows = std::max(most_rows, span.rows);
  }

  // Each thread's memory is its strips, then its records.
  const size_t strips_floats = (most_strips + 1) * shape.strip_floats();
  const std::vector<float*> scratch =
      pass.device.scratch().for_each_thread(strips_floats + most_rows * record_floats());
  std::vector<float*> records;  // [thread][row]
  for (float* memory : scratch) {
    for (int row = 0; row < most_rows; ++row) {
      records.push_back(memory + strips_floats + row * record_floats());
    }
  }

  // With too few heads to keep the threads busy, they share out each head's strips.
  const int spans = static_cast<int>(walks.size());
  const int parts =
      std::min(shape.strips(), ceil_div(4 * pass.device.threads, spans * shape.heads));
  pass.share(spans * shape.heads * parts, [&](int task, int thread) {
    const int part = task % parts;
    const int head = task / parts % shape.heads;
    const int index = task / parts / shape.heads;
    const Span& span = pass.batch.spans[index];
    float* const* own_records = &records[size_t{1} * thread * most_rows];
    const int first_strip = shape.strips() * part / parts;
    const int end_strip = shape.strips() * (part + 1) / parts;
    const int column = head * shape.value_dim;
    {
      const WithoutDenormals without_denormals;
      prepare(pass, span, head, *own_records);
      if (part == 0) log(pass.device.kernels, span, head, *own_records);
      const HeadRows rows{own_records, 0, pass.row(out, span.first_row) + column,
                          static_cast<size_t>(out.stride()), options.skip[head]};
      walk_head(pass.device.kernels, cache, shape, walks[index], rows, head, first_strip, end_strip,
                scratch[thread]);
    }
    const int end_column = column + std::min(end_strip * kStrip, shape.value_dim);
    pass.wrote(out, span.rows, {column + first_strip * kStrip, end_column}, thread);
  });
}

}  // namespace

Value recur(Program& program, RecurrenceInputs in, StateCache cache, int state,
            RecurrenceOptions options) {
  const std::vector<RecurrentShape>& shapes = cache.layout.recurrences;
  check(state >= 0 && state < std::ssize(shapes), "the cache has no such recurrence");
  const RecurrentShape shape = shapes[state];
  const int key_heads = in.keys.width / shape.key_dim;
  check(in.keys.width % shape.key_dim == 0 && shape.heads % key_heads == 0 &&
            in.queries.width == in.keys.width,
        "a recurrence's queries and keys must be whole heads, which divide its own");
  check(in.values.width == shape.heads * shape.value_dim,
        "a recurrence's values must be as wide as its state's heads");
  check(in.betas.has_value() == shape.delta_rule, "the delta rule, and only it, takes betas");
  const Value betas = in.betas.value_or(in.steps);
  if (options.skip.empty()) options.skip.resize(shape.heads);
  for (ptrdiff_t size :
       {std::ssize(options.rates), std::ssize(options.step_bias), std::ssize(options.skip),
        ptrdiff_t{in.steps.width}, ptrdiff_t{betas.width}}) {
    check(size == shape.heads, "a recurrence needs one step, beta, rate, bias and skip a head");
  }
  check(options.least_step <= options.most_step, "a recurrence's step limits are out of order");

  const Value out = program.new_value(in.values.width);
  const float dim = static_cast<float>(shape.key_dim);
  program.append("recurrence", {in.queries, in.keys, in.values, in.steps, betas}, {out},
                 RecurrenceOp{in, out, std::move(cache), shape, std::move(options), key_heads,
                              std::vector(shape.key_dim, 1.f / std::sqrt(dim)),
                              std::vector(shape.key_dim, 1.f / dim)},
                 {.reports_columns = true});
  return out;
}

}  // namespace forerun
