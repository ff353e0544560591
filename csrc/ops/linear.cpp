// Linear layers over a whole value, or each over its own part of one.
#include <utility>

#include "core/check.h"
#include "ops/products.h"

namespace forerun {
namespace {

// Layers that read one input in the same prepared form.
struct SharedInput {
  void operator()(const Pass& pass) const {
    uint8_t* memory =
        pass.device.scratch().shared.reserve<uint8_t>(layers[0].row_bytes * pass.rows);
    const PreparedRows rows(layers[0], pass.rows, memory);
    pass.device.pool().run(rows.tiling.tiles, [&](int tile, int) {
      const int end = rows.tiling.start(tile + 1);
      for (int row = rows.tiling.start(tile); row < end; ++row) rows.fill(row, pass.row(x, row));
    });
    Products products(layers.size());
    for (size_t i = 0; i < layers.size(); ++i) {
      products.add(layers[i], rows, pass.row(results[i], 0), results[i].stride());
    }
    products.run(pass.device.pool());
  }

  Value x;
  std::vector<PlannedLinear> layers;
  std::vector<Value> results;
};

// Each layer reads its own part of the input, and writes whole units of outputs.
struct SplitInput {
  void operator()(const Pass& pass) const {
    size_t row_bytes = 0;
    for (const PlannedLinear& layer : layers) row_bytes += layer.row_bytes;
    uint8_t* memory = pass.device.scratch().shared.reserve<uint8_t>(row_bytes * pass.rows);
    float* result = pass.row(out, 0);
    std::vector<PreparedRows> parts;
    parts.reserve(layers.size());
    Products products(layers.size());
    for (const PlannedLinear& layer : layers) {
      products.add(layer, parts.emplace_back(layer, pass.rows, memory), result, out.stride());
      memory += layer.row_bytes * pass.rows;
      result += layer.out_stride();
    }
    const int inputs = layers[0].matrix.layout.inputs;
    pass.device.pool().run(static_cast<int>(parts.size()), [&](int part, int) {
      for (int row = 0; row < pass.rows; ++row) {
        parts[part].fill(row, pass.row(x, row) + part * inputs);
      }
    });
    products.run(pass.device.pool());
  }

  Value x;
  std::vector<PlannedLinear> layers;
  Value out;
};

}  // namespace

std::vector<Value> linears(Program& program, Value x, std::vector<Linear> layers, bool exact) {
  std::vector<SharedInput> groups;
  std::vector<Value> results;
  for (Linear& given : layers) {
    PlannedLinear layer(program.device.kernels, std::move(given), x.width, exact);
    if (groups.empty() || !groups.back().layers[0].shares_input_with(layer)) {
      groups.push_back({x, {}, {}});
    }
    results.push_back(program.new_value(layer.matrix.layout.outputs));
    groups.back().results.push_back(results.back());
    groups.back().layers.push_back(std::move(layer));
  }
  for (const SharedInput& group : groups) program.append("linear", {x}, group.results, group);
  return results;
}

Value head_linears(Program& program, Value x, std::vector<Linear> layers, bool exact) {
  check(!layers.empty() && x.width % layers.size() == 0, "the layers must divide their input");
  const int inputs = x.width / static_cast<int>(layers.size());
  std::vector<PlannedLinear> planned;
  std::vector<int32_t> columns;  // those that are not padding
  int width = 0;
  for (Linear& given : layers) {
    const auto& layer =
        planned.emplace_back(program.device.kernels, std::move(given), inputs, exact);
    for (int i = 0; i < layer.matrix.layout.outputs; ++i) columns.push_back(width + i);
    width += layer.out_stride();
    check(width <= 1 << 24, "the layers have too many outputs together");
  }
  const Value out = program.new_value(width);
  program.append("linear", {x}, {out}, SplitInput{x, std::move(planned), out});
  return std::ssize(columns) == width ? out : select_columns(program, out, std::move(columns));
}

}  // namespace forerun
