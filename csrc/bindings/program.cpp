// Recording and running programs.
#include "bindings/bindings.h"
#include "ops/adapter.h"
#include "ops/ops.h"
#include "ops/sketch.h"

namespace forerun {
namespace {

using namespace nb::literals;
using Rows = Array<float, 2>;
using Numbers = std::vector<float>;
// The fields of the structures in ops/ops.h and core/batch.h, in order.
using StateFields = std::tuple<int, std::vector<std::pair<int, int>>, int>;
using SpanFields =
    std::tuple<std::vector<int32_t>, int, BlockTables, std::vector<int32_t>, int, StateFields>;
using LinearFields = std::pair<Matrix, Numbers>;
using ExpertFields = std::tuple<std::optional<LinearFields>, LinearFields, LinearFields>;
using RoutingFields = std::tuple<int, bool, bool, Numbers, int, int, float, Numbers>;
using RecurrenceFields = std::tuple<bool, Numbers, Numbers, Numbers, float, float>;

template <class Structure, class Fields>
Structure from_fields(Fields& fields) {
  return std::apply([](auto&... field) { return Structure{std::move(field)...}; }, fields);
}

template <class Structure, class Fields>
std::vector<Structure> each_from_fields(std::vector<Fields>& all) {
  std::vector<Structure> structures;
  for (Fields& fields : all) structures.push_back(from_fields<Structure>(fields));
  return structures;
}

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

// From an adapter or None for each span. The caller holds the objects during the pass.
std::vector<const Adapter*> adapters_of_rows(const Program& program, const Batch& batch, int rows,
                                             const std::vector<nb::object>& adapters) {
  std::vector<const Adapter*> of_rows;
  if (adapters.empty()) return of_rows;
  check(program.takes_adapters, "this program takes no adapters");
  check(adapters.size() == batch.spans.size() && batch.rows() == rows,
        "adapters need a span for every row");
  for (size_t at = 0; at < adapters.size(); ++at) {
    const Adapter* adapter = nullptr;
    check(adapters[at].is_none() ||
              (nb::try_cast(adapters[at], adapter) && &adapter->kernels == &program.device.kernels),
          "a span's adapter must be None, or packed for this device");
    of_rows.insert(of_rows.end(), batch.spans[at].rows, adapter);
  }
  return of_rows;
}

// Returns the fields of PassCounts.
std::tuple<int64_t, int64_t, int64_t> run(Program& program, int rows, std::vector<SpanFields> spans,
                                          const std::vector<Rows>& inputs,
                                          const std::vector<Rows>& outputs,
                                          const std::vector<nb::object>& adapters) {
  program.check_finished();
  check(rows >= 1 && rows <= kMostRows, "a pass needs 1 to 2^20 rows");
  Batch batch;
  for (auto& [tokens, start, block_tables, parents, skipped, states] : spans) {
    auto& [source, saves, log] = states;
    batch.add(tokens, start, std::move(parents), std::move(block_tables), skipped,
              {source, each_from_fields<StateSave>(saves), log});
  }
  batch.adapters = adapters_of_rows(program, batch, rows, adapters);
  const std::vector<float*> input_memory = memory_of(inputs, program.inputs, rows);
  const std::vector<float*> output_memory = memory_of(outputs, program.outputs, rows);
  const WithoutGil without_gil;
  const PassCounts counts = program.run(batch, rows, input_memory, output_memory);
  return {counts.barriers, counts.weight_bytes, counts.experts};
}

std::map<std::string, double> take_profile(Program& program) {
  program.check_finished();
  const WithoutGil without_gil;
  return program.take_profile();
}

std::vector<Value> record_linears(Program& program, Value x, std::vector<LinearFields> layers,
                                  bool exact) {
  return linears(program, x, each_from_fields<Linear>(layers), exact);
}

Value record_head_linears(Program& program, Value x, std::vector<LinearFields> layers, bool exact) {
  return head_linears(program, x, each_from_fields<Linear>(layers), exact);
}

Value record_sketched_linear(Program& program, Value x, LinearFields layer,
                             const Array<const uint32_t, 1>& signs,
                             const Array<const int8_t, 1>& coordinates,
                             const Array<const float, 1>& scales,
                             const Array<const float, 1>& vectors, int read_inputs,
                             int exact_outputs, bool exact) {
  const auto view = [](const auto& array) { return std::span(aligned_data(array), array.size()); };
  return sketched_linear(
      program, x, from_fields<Linear>(layer),
      {view(signs),
       view(coordinates),
       view(scales),
       view(vectors),
       read_inputs,
       exact_outputs,
       {owner_of(signs), owner_of(coordinates), owner_of(scales), owner_of(vectors)}},
      exact);
}

Value record_experts(Program& program, Value x, Value scores, std::vector<ExpertFields> triples,
                     RoutingFields routing,
                     std::variant<Activation, std::pair<float, float>> activation, bool exact) {
  std::vector<Expert> members;
  for (auto& [gate, up, down] : triples) {
    members.push_back({gate ? std::optional(from_fields<Linear>(*gate)) : std::nullopt,
                       from_fields<Linear>(up), from_fields<Linear>(down)});
  }
  auto* clamped = std::get_if<1>(&activation);
  return experts(
      program, x, scores, std::move(members), from_fields<Routing>(routing),
      clamped ? ExpertActivation(from_fields<ClampedSwiglu>(*clamped)) : std::get<0>(activation),
      exact);
}

Value record_attention(Program& program, Value queries, std::optional<Value> keys,
                       std::optional<Value> values, const KvCache& cache, int layer, float scale,
                       int window, float softcap, int first_position, int table, Numbers sinks,
                       std::optional<ChosenGroups> chosen, bool causal, bool window_from_start) {
  return attention(program, queries, keys, values, cache,
                   {layer, scale, window, softcap, first_position, table, std::move(sinks), causal,
                    window_from_start},
                   chosen);
}

Value record_recurrence(Program& program, Value queries, Value keys, Value values, Value steps,
                        std::optional<Value> betas, const StateCache& cache, int state,
                        RecurrenceFields options) {
  return recur(program, {queries, keys, values, steps, betas}, cache, state,
               from_fields<RecurrenceOptions>(options));
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("tanh", Activation::tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("relu_squared", Activation::relu_squared)
      .value("identity", Activation::identity);
  nb::class_<Value>(module, "Value")
      .def_ro("width", &Value::width)
      .def_prop_ro("is_view", &Value::is_view)
      .def_prop_ro("stride", &Value::stride);
  nb::class_<ChosenGroups>(module, "ChosenGroups");
  nb::class_<Program>(module, "Program")
      .def(nb::init<Device&, bool>(), "device"_a, "takes_adapters"_a = false,
           nb::keep_alive<1, 2>())
      .def("input", &Program::input)
      .def("linears", record_linears)
      .def("head_linears", record_head_linears)
      .def("sketched_linear", record_sketched_linear)
      .def("attention", record_attention, "queries"_a, "keys"_a.none(), "values"_a.none(),
           "cache"_a, "layer"_a, "scale"_a, "window"_a, "softcap"_a, "first_position"_a, "table"_a,
           "sinks"_a, "chosen"_a = nb::none(), "causal"_a = true, "window_from_start"_a = false)
      .def("choose_groups", choose_groups)
      .def("convolve", convolve)
      .def("recur", record_recurrence, "queries"_a, "keys"_a, "values"_a, "steps"_a,
           "betas"_a.none(), "cache"_a, "state"_a, "options"_a)
      .def("embed", embed)
      .def("embed_positions", embed_positions)
      .def("experts", record_experts)
      .def("rotary_angles", rotary_angles)
      .def("rotate", rotate)
      .def("normalize", normalize)
      .def("activate", activate)
      .def("gate", gate)
      .def("dots", dots)
      .def("signed_sqrt", signed_sqrt)
      .def("add", add)
      .def("scale", scale)
      .def("scale_by_position", scale_by_position)
      .def("concatenate", concatenate)
      .def("slice", slice)
      .def("select", select_columns)
      .def("finish", &Program::finish)
      .def("run", run, "rows"_a, "spans"_a, "inputs"_a, "outputs"_a, "adapters"_a = nb::tuple())
      .def("take_profile", take_profile);
}

}  // namespace forerun
