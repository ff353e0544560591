// Operations in which each row stands alone.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"
#include "weights/pack.h"

namespace forerun {
namespace {

// Records an operation that fills one row of its result: fill(pass, row, destination).
template <class Fill>
Value record(Program& program, std::vector<Value> reads, int width, Fill fill) {
  const Value out = program.new_value(width);
  program.append_rowwise(std::move(reads), out,
                         [=](const Pass& pass, int row) { fill(pass, row, pass.row(out, row)); });
  return out;
}

// The same for one whose units of columns stand alone: fill(pass, row, columns, their destination).
template <class Fill>
Value record_columnwise(Program& program, std::vector<Value> reads, int unit, Fill fill,
                        std::vector<Value> whole_reads = {}) {
  const Value out = program.new_value(reads[0].width);
  auto action = [=](const Pass& pass, int row, Columns columns) {
    fill(pass, row, columns, pass.row(out, row) + columns.first);
  };
  program.append_columnwise(std::move(reads), out, unit, action, std::move(whole_reads));
  return out;
}

void require_spans(Program& program, int vocabulary = INT32_MAX) {
  program.require([=](const Pass& pass) {
    check(pass.batch.rows() == pass.rows, "this program needs a span for every row");
    for (int32_t token : pass.batch.tokens) {
      check(token >= 0 && token < vocabulary, "a token id lies outside the vocabulary");
    }
  });
}

// Multiplies each equal run of x by its own factor.
Value scale_runs(Program& program, Value factors, Value x) {
  const int run = x.width / factors.width;
  auto fill = [=](const Pass& pass, int row, float* out) {
    const float* from = pass.row(x, row);
    for (float factor : std::span(pass.row(factors, row), factors.width)) {
      out = std::transform(from, from + run, out, [=](float value) { return value * factor; });
      from += run;
    }
  };
  return record(program, {factors, x}, x.width, fill);
}

}  // namespace

Value embed(Program& program, Matrix table) {
  require_spans(program, table.layout.outputs);
  return record(program, {}, table.layout.inputs, [=](const Pass& pass, int row, float* out) {
    unpack_row(pass.device.kernels, table, pass.batch.tokens[row], out);
  });
}

Value embed_positions(Program& program, Matrix table, int offset) {
  check(offset >= 0 && offset < table.layout.outputs, "the offset lies outside the table");
  require_spans(program);
  program.require([=](const Pass& pass) {
    check(std::ranges::max(pass.batch.positions) < table.layout.outputs - offset,
          "a position lies beyond the model's context");
  });
  return record(program, {}, table.layout.inputs, [=](const Pass& pass, int row, float* out) {
    unpack_row(pass.device.kernels, table, pass.batch.positions[row] + offset, out);
  });
}

Value rotary_angles(Program& program, std::vector<float> frequencies, float scale) {
  const int half = static_cast<int>(frequencies.size());
  require_spans(program);
  return record(program, {}, 2 * half, [=](const Pass& pass, int row, float* out) {
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(pass.batch.positions[row]) * frequencies[i];
      out[i] = std::cos(angle) * scale;
      out[half + i] = std::sin(angle) * scale;
    }
  });
}

Value rotate(Program& program, Value x, Value angles, int head_dim) {
  check(head_dim >= angles.width && x.width % head_dim == 0, "the heads do not fit the angles");
  const int half = angles.width / 2;
  auto fill = [=](const Pass& pass, int row, Columns columns, float* __restrict to) {
    const float* cosines = pass.row(angles, row);
    const float* sines = cosines + half;
    for (int head = columns.first; head < columns.end; head += head_dim, to += head_dim) {
      const float* from = pass.row(x, row) + head;
      for (int i = 0; i < half; ++i) to[i] = from[i] * cosines[i] - from[half + i] * sines[i];
      for (int i = 0; i < half; ++i)
        to[half + i] = from[half + i] * cosines[i] + from[i] * sines[i];
      std::copy(from + 2 * half, from + head_dim, to + 2 * half);
    }
  };
  return record_columnwise(program, {x}, head_dim, fill, {angles});
}

Value normalize(Program& program, Value x, std::vector<float> gain, std::vector<float> bias,
                float epsilon, bool centred, int group) {
  const int size = static_cast<int>(gain.size());
  check(size > 0 && x.width % size == 0, "a norm's size must divide its input's width");
  check(bias.empty() || bias.size() == gain.size(), "a norm's bias and gain differ in size");
  check(group >= 0 && (group == 0 || size % group == 0), "a norm's group must divide its size");
  const int run = group ? group : size;
  auto fill = [=](const Pass& pass, int row, Columns columns, float* out) {
    for (int start = columns.first; start < columns.end; start += run, out += run) {
      const int part = group ? start % size : 0;
      pass.device.kernels.normalize(pass.row(x, row) + start, run, epsilon, centred, &gain[part],
                                    bias.empty() ? nullptr : &bias[part], out);
    }
  };
  return record_columnwise(program, {x}, run, fill);
}

Value activate(Program& program, Value x, Activation activation) {
  auto fill = [=](const Pass& pass, int row, Columns columns, float* out) {
    pass.device.kernels.activate(activation, pass.row(x, row) + columns.first, nullptr,
                                 columns.count(), out);
  };
  return record_columnwise(program, {x}, 1, fill);
}

Value gate(Program& program, Value gates, Value x, Activation activation) {
  check(x.width % gates.width == 0, "the gates must divide their values");
  if (gates.width < x.width) return scale_runs(program, activate(program, gates, activation), x);
  auto fill = [=](const Pass& pass, int row, Columns columns, float* out) {
    pass.device.kernels.activate(activation, pass.row(gates, row) + columns.first,
                                 pass.row(x, row) + columns.first, columns.count(), out);
  };
  return record_columnwise(program, {gates, x}, 1, fill);
}

Value dots(Program& program, Value a, Value b, int runs) {
  check(a.width == b.width && runs >= 1 && a.width % runs == 0, "the runs must divide both inputs");
  const int run = a.width / runs;
  return record(program, {a, b}, runs, [=](const Pass& pass, int row, float* out) {
    for (int start = 0; start < a.width; start += run) {
      const float* first = pass.row(a, row) + start;
      *out++ = std::inner_product(first, first + run, pass.row(b, row) + start, 0.f);
    }
  });
}

Value signed_sqrt(Program& program, Value x) {
  return record(program, {x}, x.width, [=](const Pass& pass, int row, float* out) {
    const float* from = pass.row(x, row);
    std::transform(from, from + x.width, out, [](float value) {
      return value == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(value), 1e-6f)), value);
    });
  });
}

Value add(Program& program, Value a, Value b) {
  check(a.width == b.width, "the terms of a sum differ in width");
  auto fill = [=](const Pass& pass, int row, Columns columns, float* out) {
    const float* first = pass.row(a, row) + columns.first;
    std::transform(first, first + columns.count(), pass.row(b, row) + columns.first, out,
                   std::plus());
  };
  return record_columnwise(program, {a, b}, 1, fill);
}

Value scale(Program& program, Value x, float factor) {
  auto fill = [=](const Pass& pass, int row, Columns columns, float* out) {
    const float* from = pass.row(x, row) + columns.first;
    std::transform(from, from + columns.count(), out, [=](float value) { return value * factor; });
  };
  return record_columnwise(program, {x}, 1, fill);
}

Value scale_by_position(Program& program, Value x, float strength, int period) {
  check(period >= 1, "a period must be at least one position");
  require_spans(program);
  const Value factors = record(program, {}, 1, [=](const Pass& pass, int row, float* out) {
    *out = 1.f + strength * std::log1p(static_cast<float>(pass.batch.positions[row] / period));
  });
  return scale_runs(program, factors, x);
}

Value concatenate(Program& program, std::vector<Value> parts) {
  int64_t width = 0;
  for (Value part : parts) width += part.width;
  check(width <= INT32_MAX, "the parts are too wide together");
  auto fill = [=](const Pass& pass, int row, float* out) {
    for (Value part : parts) out = std::copy_n(pass.row(part, row), part.width, out);
  };
  return record(program, parts, static_cast<int>(width), fill);
}

Value slice(Program& program, Value x, int start, int width) {
  check(start >= 0 && width >= 1 && width <= x.width - start, "a slice lies outside its value");
  // A view must start on a whole unit, so that it can be read in whole units.
  if (start % kOutputUnit == 0 && width < x.width) return program.view(x, start, width);
  return record(program, {x}, width, [=](const Pass& pass, int row, float* out) {
    std::copy_n(pass.row(x, row) + start, width, out);
  });
}

Value select_columns(Program& program, Value x, std::vector<int32_t> columns) {
  check(columns.size() <= 1 << 24, "too many columns are selected");
  const int width = static_cast<int>(columns.size());
  std::vector<std::pair<int, int>> runs;  // of consecutive columns: the first, and how many
  for (int32_t column : columns) {
    check(column >= 0 && column < x.width, "a selected column lies outside its value");
    if (runs.empty() || runs.back().first + runs.back().second != column)
      runs.emplace_back(column, 0);
    ++runs.back().second;
  }
  constexpr int kShortestCopy = 8;  // on average; below that, single columns are faster
  if (std::ssize(runs) * kShortestCopy > width) {
    return record(program, {x}, width, [=](const Pass& pass, int row, float* out) {
      const float* from = pass.row(x, row);
      for (int32_t column : columns) *out++ = from[column];
    });
  }
  return record(program, {x}, width, [=](const Pass& pass, int row, float* out) {
    for (auto [first, count] : runs) out = std::copy_n(pass.row(x, row) + first, count, out);
  });
}

}  // namespace forerun
