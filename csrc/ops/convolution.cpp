// A short causal convolution of each column, over a row and its last few ancestors.
#include <algorithm>
#include <memory>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"

namespace forerun {
namespace {

// A task's weights and the rows under its taps stay in the nearest cache.
constexpr int kTaskColumns = 1024;
constexpr int kTaskRows = 32;
constexpr float kZeros[kTaskColumns] = {};

struct ConvolutionOp {
  void operator()(const Pass& pass) const;
  void run_rows(const Pass& pass, const Span& span, int first_row, Columns columns) const;

  Value x;
  Value out;
  StateCache cache;
  ConvShape shape;
  std::vector<float> weights;  // [taps][stride]
  std::vector<float> bias;     // [stride], or empty
  Activation activation;
};

void ConvolutionOp::run_rows(const Pass& pass, const Span& span, int first_row,
                             Columns columns) const {
  const Kernels& kernels = pass.device.kernels;
  const size_t stride = shape.stride();
  const int column = columns.first;
  const int count = round_up(columns.count(), kOutputUnit);
  const StateSlots& states = span.states;
  const float* source = cache.slot(states.source);

  // The inputs under each tap at this row. Row -1 stands for the source, and lacks the first.
  const float* window[kMostTaps];
  auto look_back = [&](int row) {
    int tap = shape.rows;
    for (; tap >= 0 && row >= 0; --tap, row = span.parent_row(row)) {
      window[tap] = pass.row(x, span.first_row + row) + column;
    }
    for (int kept = shape.rows - 1; tap >= 0 && kept >= 0; --tap, --kept) {
      window[tap] = source ? source + shape.slot_start + kept * stride + column : kZeros;
    }
  };

  const int end_row = std::min(span.rows, first_row + kTaskRows);
  for (int row = first_row; row < end_row; ++row) {
    look_back(row);
    const float* upcoming =
        row + 1 < end_row ? pass.row(x, span.first_row + row + 1) + column : nullptr;
    kernels.convolve(window, shape.rows + 1, &weights[column], stride,
                     bias.empty() ? nullptr : &bias[column], activation, count, upcoming,
                     pass.row(out, span.first_row + row) + column);
    if (const int draft = row - states.certain_rows(); draft >= 0 && states.log != kNoSlot) {
      float* logged = cache.log_row(states.log + draft) + shape.log_start;
      kernels.copy_past_caches(window[shape.rows], count, logged + column);
    }
  }
  for (StateSave save : states.saves) {
    if (std::max(save.rows - 1, 0) / kTaskRows != first_row / kTaskRows) continue;
    look_back(save.rows - 1);
    float* saved = cache.slot(save.slot) + shape.slot_start + column;
    for (int kept = 0; kept < shape.rows; ++kept) {
      kernels.copy_past_caches(window[kept + 1], count, saved + kept * stride);
    }
  }
  finish_saves();
}

void ConvolutionOp::operator()(const Pass& pass) const {
  std::vector<std::pair<const Span*, int>> runs;  // each with its first row
  for (const Span& span : pass.batch.spans) {
    for (int row = 0; row < span.rows; row += kTaskRows) runs.emplace_back(&span, row);
  }
  const int parts = ceil_div(shape.width, kTaskColumns);
  check(runs.size() * parts <= INT32_MAX, "a convolution's rows are too wide together");
  pass.share(static_cast<int>(runs.size()) * parts, [&](int task, int thread) {
    const auto [span, row] = runs[task / parts];
    const int first = task % parts * kTaskColumns;
    const Columns columns{first, std::min(first + kTaskColumns, shape.width)};
    run_rows(pass, *span, row, columns);
    pass.wrote(out, std::min(kTaskRows, span->rows - row), columns, thread);
  });
}

}  // namespace

Value convolve(Program& program, Value x, StateCache cache, int state,
               const std::vector<float>& weights, std::vector<float> bias, Activation activation) {
  const std::vector<ConvShape>& shapes = cache.layout.convolutions;
  check(state >= 0 && state < std::ssize(shapes), "the cache has no such convolution");
  const ConvShape shape = shapes[state];
  const size_t taps = shape.rows + 1;
  check(x.width == shape.width, "a convolution's input differs in width from its state");
  check(weights.size() == taps * shape.width,
        "a convolution needs a weight for each tap and column");
  check(bias.empty() || std::ssize(bias) == shape.width, "a convolution needs a bias a column");

  std::vector<float> padded(taps * shape.stride());
  for (size_t tap = 0; tap < taps; ++tap) {
    std::copy_n(&weights[tap * shape.width], shape.width, &padded[tap * shape.stride()]);
  }
  if (!bias.empty()) bias.resize(shape.stride());
  const Value out = program.new_value(x.width);
  const auto op = std::make_shared<const ConvolutionOp>(ConvolutionOp{
      x, out, std::move(cache), shape, std::move(padded), std::move(bias), activation});
  Fusion fusion{.reports_columns = true, .group = kTaskColumns};
  // The kernel reads a row's padding too, which no epilogue waits for.
  if (shape.width == shape.stride()) {
    fusion.by_columns = [op](const Pass& pass, Columns columns) {
      for (const Span& span : pass.batch.spans) {
        for (int row = 0; row < span.rows; row += kTaskRows) op->run_rows(pass, span, row, columns);
      }
    };
  }
  program.append("convolution", {x}, {out}, [op](const Pass& pass) { (*op)(pass); }, fusion);
  program.require([op](const Pass& pass) {
    check(pass.batch.rows() == pass.rows, "a convolution needs a span for every row");
    op->cache.check_spans(pass.batch);
  });
  return out;
}

}  // namespace forerun
