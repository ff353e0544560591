// Operations in which each row stands alone.
#include <algorithm>
#include <cmath>
#include <utility>

#include "core/check.h"
#include "ops/ops.h"
#include "weights/pack.h"

namespace forerun {
namespace {

// Records an operation that fills one row of its result: fill(pass, row, destination).
template <class Fill>
Value record(Program& program, const char* name, std::vector<Value> reads, int width, Fill fill) {
  const Value out = program.new_value(width);
  program.append(name, std::move(reads), {out}, [=](const Pass& pass) {
    pass.each_row(width, [&](int row) { fill(pass, row, pass.row(out, row)); });
  });
  return out;
}

// Records a check of the batch, since the threads that fill rows must not throw.
void require_spans(Program& program, const char* name, int vocabulary = INT32_MAX) {
  program.append(name, {}, {}, [=](const Pass& pass) {
    check(pass.batch.rows() == pass.rows, "this program needs a span for every row");
    for (int32_t token : pass.batch.tokens) {
      check(token >= 0 && token < vocabulary, "a token id lies outside the vocabulary");
    }
  });
}

}  // namespace

Value embed(Program& program, Matrix table) {
  require_spans(program, "embed", table.layout.outputs);
  return record(program, "embed", {}, table.layout.inputs,
                [=](const Pass& pass, int row, float* out) {
                  unpack_row(table, pass.batch.tokens[row], out);
                });
}

Value embed_positions(Program& program, Matrix table, int offset) {
  check(offset >= 0 && offset < table.layout.outputs, "the offset lies outside the table");
  require_spans(program, "embed");
  program.append("embed", {}, {}, [=](const Pass& pass) {
    check(std::ranges::max(pass.batch.positions) < table.layout.outputs - offset,
          "a position lies beyond the model's context");
  });
  return record(program, "embed", {}, table.layout.inputs,
                [=](const Pass& pass, int row, float* out) {
                  unpack_row(table, pass.batch.positions[row] + offset, out);
                });
}

Value rotary_angles(Program& program, std::vector<float> frequencies, float scale) {
  const int half = static_cast<int>(frequencies.size());
  require_spans(program, "rotate");
  return record(program, "rotate", {}, 2 * half, [=](const Pass& pass, int row, float* out) {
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
  return record(program, "rotate", {x, angles}, x.width,
                [=](const Pass& pass, int row, float* out) {
                  const float* cosines = pass.row(angles, row);
                  const float* sines = cosines + half;
                  for (int head = 0; head < x.width; head += head_dim) {
                    const float* from = pass.row(x, row) + head;
                    float* __restrict to = out + head;
                    for (int i = 0; i < half; ++i)
                      to[i] = from[i] * cosines[i] - from[half + i] * sines[i];
                    for (int i = 0; i < half; ++i)
                      to[half + i] = from[half + i] * cosines[i] + from[i] * sines[i];
                    std::copy(from + 2 * half, from + head_dim, to + 2 * half);
                  }
                });
}

Value normalize(Program& program, Value x, std::vector<float> gain, std::vector<float> bias,
                float epsilon, bool centred) {
  const int size = static_cast<int>(gain.size());
  check(size > 0 && x.width % size == 0, "a norm's size must divide its input's width");
  check(bias.empty() || bias.size() == gain.size(), "a norm's bias and gain differ in size");
  return record(program, "norm", {x}, x.width, [=](const Pass& pass, int row, float* out) {
    for (int start = 0; start < x.width; start += size) {
      pass.device.kernels.normalize(pass.row(x, row) + start, size, epsilon, centred, gain.data(),
                                    bias.empty() ? nullptr : bias.data(), out + start);
    }
  });
}

Value activate(Program& program, Value x, Activation activation) {
  return record(program, "activate", {x}, x.width, [=](const Pass& pass, int row, float* out) {
    pass.device.kernels.activate(activation, pass.row(x, row), nullptr, x.width, out);
  });
}

Value gate(Program& program, Value gates, Value x, Activation activation) {
  check(gates.width == x.width, "gates and their values differ in width");
  auto fill = [=](const Pass& pass, int row, float* out) {
    pass.device.kernels.activate(activation, pass.row(gates, row), pass.row(x, row), x.width, out);
  };
  return record(program, "activate", {gates, x}, x.width, fill);
}

Value add(Program& program, Value a, Value b) {
  check(a.width == b.width, "the terms of a sum differ in width");
  return record(program, "add", {a, b}, a.width, [=](const Pass& pass, int row, float* out) {
    const float* first = pass.row(a, row);
    std::transform(first, first + a.width, pass.row(b, row), out, std::plus());
  });
}

Value scale(Program& program, Value x, float factor) {
  return record(program, "scale", {x}, x.width, [=](const Pass& pass, int row, float* out) {
    const float* from = pass.row(x, row);
    std::transform(from, from + x.width, out, [=](float value) { return value * factor; });
  });
}

Value concatenate(Program& program, std::vector<Value> parts) {
  int64_t width = 0;
  for (Value part : parts) width += part.width;
  check(width <= INT32_MAX, "the parts are too wide together");
  auto fill = [=](const Pass& pass, int row, float* out) {
    for (Value part : parts) out = std::copy_n(pass.row(part, row), part.width, out);
  };
  return record(program, "concatenate", parts, static_cast<int>(width), fill);
}

Value slice(Program& program, Value x, int start, int width) {
  check(start >= 0 && width >= 1 && width <= x.width - start, "a slice lies outside its value");
  return record(program, "split", {x}, width, [=](const Pass& pass, int row, float* out) {
    std::copy_n(pass.row(x, row) + start, width, out);
  });
}

}  // namespace forerun
