// Recording and running programs.
#include "bindings/bindings.h"
#include "ops/ops.h"

namespace forerun {
namespace {

using namespace nb::literals;
using Rows = Array<float, 2>;
using SpanFields = std::tuple<std::vector<int32_t>, int, BlockTables, std::vector<int32_t>, int>;

std::vector<float*> memory_of(const std::vector<Rows>& arrays, const std::vector<Value>& values,
                              int rows) {
  check(arrays.size() == values.size(), "the program takes another number of arrays");
  std::vector<float*> memory;
  for (size_t i = 0; i < arrays.size(); ++i) {
    check(arrays[i].shape(0) == static_cast<size_t>(rows) &&
              arrays[i].shape(1) == static_cast<size_t>(values[i].stride()),
          "an array must be [rows, stride]");
    memory.push_back(aligned_data(arrays[i]));
  }
  return memory;
}

void run(Program& program, int rows, std::vector<SpanFields> spans, const std::vector<Rows>& inputs,
         const std::vector<Rows>& outputs) {
  program.check_finished();
  check(rows >= 1 && rows <= kMostRows, "a pass needs 1 to 2^20 rows");
  Batch batch;
  for (auto& [tokens, start, block_tables, parents, skipped] : spans) {
    batch.add(tokens, start, std::move(parents), std::move(block_tables), skipped);
  }
  const std::vector<float*> input_memory = memory_of(inputs, program.inputs, rows);
  const std::vector<float*> output_memory = memory_of(outputs, program.outputs, rows);
  const WithoutGil without_gil;
  program.run(batch, rows, input_memory, output_memory);
}

std::map<std::string, double> take_profile(Program& program) {
  program.check_finished();
  const WithoutGil without_gil;
  return program.take_profile();
}

std::vector<Value> record_linears(Program& program, Value x,
                                  std::vector<std::pair<Matrix, std::vector<float>>> pairs,
                                  bool exact) {
  std::vector<Linear> layers;
  for (auto& [matrix, bias] : pairs) layers.push_back({matrix, std::move(bias)});
  return linears(program, x, std::move(layers), exact);
}

Value record_experts(Program& program, Value x, Value scores,
                     const std::vector<std::tuple<Matrix, Matrix, Matrix>>& triples, int active,
                     bool renormalize, Activation activation, bool exact) {
  std::vector<Expert> members;
  for (const auto& [gate, up, down] : triples) members.push_back({gate, up, down});
  return experts(program, x, scores, members, {active, renormalize, activation}, exact);
}

Value record_attention(Program& program, Value queries, Value keys, Value values,
                       const KvCache& cache, int layer, float scale, int window, float softcap,
                       int first_position, int table) {
  return attention(program, queries, keys, values, cache,
                   {layer, scale, window, softcap, first_position, table});
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("tanh", Activation::tanh);
  nb::class_<Value>(module, "Value")
      .def_ro("width", &Value::width)
      .def_prop_ro("stride", &Value::stride);
  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("input", &Program::input)
      .def("linears", record_linears)
      .def("attention", record_attention)
      .def("embed", embed)
      .def("embed_positions", embed_positions)
      .def("experts", record_experts)
      .def("rotary_angles", rotary_angles)
      .def("rotate", rotate)
      .def("normalize", normalize)
      .def("activate", activate)
      .def("gate", gate)
      .def("add", add)
      .def("scale", scale)
      .def("concatenate", concatenate)
      .def("slice", slice)
      .def("finish", &Program::finish)
      .def("run", run, "rows"_a, "spans"_a, "inputs"_a, "outputs"_a)
      .def("take_profile", take_profile);
}

}  // namespace forerun
