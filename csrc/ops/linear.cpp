// Linear layers over a whole value, or each over its own part of one.
//
// Preparing the input for a kernel is a row-wise step, so it joins the steps that make that input.
// All the layers of one call are one job, whatever their formats.
#include <memory>
#include <utility>

#include "core/check.h"
#include "ops/products.h"

namespace forerun {
namespace {

struct LinearOp {
  struct Part {
    std::shared_ptr<const PlannedLinear> layer;
    Value prepared;  // not by row, but as `PreparedRows` lays them out
    Value out;
    int first_input = 0;  // among x's columns
  };

  static PreparedRows rows_of(const Pass& pass, const PlannedLinear& layer, Value prepared) {
    return {layer, pass.rows, reinterpret_cast<uint8_t*>(pass.row(prepared, 0))};
  }

  void operator()(const Pass& pass) const {
    Products products(parts.size());
    for (const auto& [layer, prepared, out, first_input] : parts) {
      products.add(*layer, rows_of(pass, *layer, prepared), pass.row(out, 0), out.stride(), &out);
    }
    if (pass.batch.adapters.empty()) return products.run(pass);
    LowRankProducts adapted(pass);
    for (const Part& part : parts) {
      adapted.add(part.layer->matrix, pass.rows, [&](int row) {
        return LowRankProducts::Input{row, pass.row(x, row) + part.first_input};
      });
    }
    products.run(pass, adapted.start());
  }

  // Records the preparation of x's columns from `start` on.
  static Value prepare(Program& program, Value x, int start,
                       std::shared_ptr<const PlannedLinear> layer) {
    const size_t floats = (layer->row_bytes + sizeof(float) - 1) / sizeof(float);
    const Value prepared = program.new_value(static_cast<int>(floats));
    if (layer->matrix.permutation || layer->matrix.layout.inputs < x.width) {
      program.append_rowwise({x}, prepared, [=](const Pass& pass, int row) {
        rows_of(pass, *layer, prepared).fill(row, pass.row(x, row) + start);
      });
    } else {
      auto fill = [=](const Pass& pass, int row, Columns columns) {
        rows_of(pass, *layer, prepared).fill(row, pass.row(x, row), columns);
      };
      program.append_columnwise({x}, prepared, kEpilogueColumns, fill);
    }
    return prepared;
  }

  void record(Program& program, std::vector<Value> results) const {
    std::vector<Value> reads;
    if (program.takes_adapters) reads.push_back(x);
    Products of_one_row(parts.size());
    for (const Part& part : parts) {
      reads.push_back(part.prepared);
      of_one_row.add(*part.layer, {*part.layer, 1, nullptr}, nullptr, 0);
    }
    Fusion fusion{.reports_columns = true};
    if (!of_one_row.are_narrow())
      fusion.first_reads = of_one_row.first_reads(program.device.threads);
    program.append("linear", std::move(reads), std::move(results), *this, std::move(fusion));
  }

  Value x;
  std::vector<Part> parts = {};
};

std::vector<std::shared_ptr<const PlannedLinear>> plan_all(const Program& program,
                                                           std::vector<Linear>& layers, int inputs,
                                                           bool exact) {
  std::vector<std::shared_ptr<const PlannedLinear>> planned;
  for (Linear& layer : layers) {
    planned.push_back(
        std::make_shared<PlannedLinear>(program.device.kernels, std::move(layer), inputs, exact));
  }
  return planned;
}

}  // namespace

std::vector<Value> linears(Program& program, Value x, std::vector<Linear> layers, bool exact) {
  LinearOp op{x};
  std::vector<Value> results;
  for (const auto& layer : plan_all(program, layers, x.width, exact)) {
    const auto alike = std::ranges::find_if(op.parts, [&](const LinearOp::Part& part) {
      return part.layer->shares_input_with(*layer);
    });
    const Value prepared =
        alike == op.parts.end() ? LinearOp::prepare(program, x, 0, layer) : alike->prepared;
    results.push_back(program.new_value(layer->matrix.layout.outputs));
    op.parts.push_back({layer, prepared, results.back()});
  }
  if (!results.empty()) op.record(program, results);
  return results;
}

// Each layer writes whole units of outputs, and their padding is then left out.
Value head_linears(Program& program, Value x, std::vector<Linear> layers, bool exact) {
  check(!layers.empty() && x.width % layers.size() == 0, "the layers must divide their input");
  const int inputs = x.width / static_cast<int>(layers.size());
  const auto planned = plan_all(program, layers, inputs, exact);
  std::vector<int32_t> columns;
  int width = 0;
  for (const auto& layer : planned) {
    for (int i = 0; i < layer->matrix.layout.outputs; ++i) columns.push_back(width + i);
    width += layer->out_stride();
    check(width <= 1 << 24, "the layers have too many outputs together");
  }
  const Value out = program.new_value(width);
  LinearOp op{x};
  int input = 0;
  int output = 0;
  for (const auto& layer : planned) {
    op.parts.push_back({layer, LinearOp::prepare(program, x, input, layer),
                        program.view(out, output, layer->out_stride()), input});
    input += inputs;
    output += layer->out_stride();
  }
  op.record(program, {out});
  return std::ssize(columns) == width ? out : select_columns(program, out, std::move(columns));
}

}  // namespace forerun
