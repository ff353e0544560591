// Packed matrices, KV caches and state caches, as views of arrays that Python allocates.
#include <algorithm>

#include "bindings/bindings.h"
#include "ops/ops.h"
#include "weights/ggml_blocks.h"
#include "weights/pack.h"

namespace forerun {
namespace {

using namespace nb::literals;
using Bytes = Array<uint8_t, 1>;

// A copy, since Python could change the indices after they were checked.
std::shared_ptr<const int32_t[]> checked_permutation(const Array<const int32_t, 1>& given,
                                                     int inputs) {
  check(given.size() == static_cast<size_t>(inputs), "a permutation needs one entry an input");
  std::shared_ptr<int32_t[]> copy(new int32_t[inputs]);
  std::copy_n(aligned_data(given), inputs, copy.get());
  for (int32_t input : std::span(copy.get(), inputs)) {
    check(input >= 0 && input < inputs, "a permutation names an input out of range");
  }
  return copy;
}

template <class Byte>
void init_matrix(Matrix* self, const Layout& layout, const Array<Byte, 1>& memory,
                 const std::optional<Array<const int32_t, 1>>& permutation) {
  check(memory.size() == layout.bytes, "the memory differs in size from the layout");
  const auto order = permutation ? checked_permutation(*permutation, layout.inputs) : nullptr;
  new (self) Matrix{layout,      const_cast<uint8_t*>(memory.data()),
                    order.get(), owner_of(memory),
                    order,       std::is_const_v<Byte>};
}

template <class T>
bool has_shape(const Array<T, 2>& array, size_t rows, size_t columns) {
  return array.shape(0) == rows && array.shape(1) == columns;
}

const Layout& writable_layout(const Matrix& matrix) {
  check(!matrix.is_read_only, "the matrix's memory is read-only");
  return matrix.layout;
}

void pack_float_bytes(const Matrix& matrix, Device& device, const Array<const uint8_t, 2>& source,
                      Format format, const Matrix* guide) {
  const Layout& layout = writable_layout(matrix);
  check(has_shape(source, layout.outputs, size_t{1} * layout.inputs * coding_of(format).bits / 8),
        "the weights differ in shape from the layout");
  const WithoutGil without_gil;
  pack_floats(device, matrix, source.data(), format, guide);
}

void pack_code_arrays(const Matrix& matrix, Device& device, const Array<const uint8_t, 2>& codes,
                      const Array<const float, 2>& scales,
                      const std::optional<Array<const float, 2>>& offsets) {
  const Layout& layout = writable_layout(matrix);
  const int groups = ceil_div(layout.inputs, layout.group);
  check(has_shape(codes, layout.outputs, layout.inputs), "the codes differ from the layout");
  check(has_shape(scales, layout.outputs, groups), "the scales differ from the layout");
  check(offsets ? layout.has_offsets && has_shape(*offsets, layout.outputs, groups)
                : !layout.has_offsets,
        "the offsets differ from the layout");
  const WithoutGil without_gil;
  pack_codes(device, matrix, codes.data(), aligned_data(scales),
             offsets ? aligned_data(*offsets) : nullptr);
}

void pack_block_arrays(const Matrix& matrix, Device& device, const Array<const uint8_t, 2>& blocks,
                       const std::optional<Array<const float, 1>>& factors,
                       const std::optional<Array<const int8_t, 2>>& grid) {
  const Layout& layout = writable_layout(matrix);
  const BlockType type = block_type_of(layout.format);
  check(type.read && has_shape(blocks, layout.outputs,
                               size_t{1} * ceil_div(layout.inputs, type.inputs) * type.bytes),
        "the blocks differ from the layout");
  check(factors ? layout.has_factors && factors->size() == static_cast<size_t>(layout.outputs)
                : !layout.has_factors,
        "the factors differ from the layout");
  const WithoutGil without_gil;
  pack_blocks(device, matrix, blocks.data(), factors ? aligned_data(*factors) : nullptr,
              grid ? std::span(grid->data(), grid->size()) : std::span<const int8_t>());
}

void init_cache(KvCache* self, const KvLayout& layout, int blocks, const Bytes& memory) {
  check(memory.size() == layout.bytes(blocks), "the memory differs in size from the layout");
  new (self) KvCache{layout, blocks, aligned_data(memory, alignof(float)), owner_of(memory)};
}

void init_state_layout(StateLayout* self, const std::vector<std::pair<int, int>>& convolutions,
                       const std::vector<std::tuple<int, int, int, bool>>& recurrences) {
  std::vector<ConvShape> conv_shapes;
  for (auto [width, rows] : convolutions) conv_shapes.push_back({width, rows});
  std::vector<RecurrentShape> recurrent_shapes;
  for (auto [heads, key_dim, value_dim, delta_rule] : recurrences) {
    recurrent_shapes.push_back({heads, key_dim, value_dim, delta_rule});
  }
  new (self) StateLayout(std::move(conv_shapes), std::move(recurrent_shapes));
}

void init_state_cache(StateCache* self, const StateLayout& layout, int slots, int log_rows,
                      const Bytes& memory) {
  check(memory.size() == layout.bytes(slots, log_rows),
        "the memory differs in size from the layout");
  auto* data = memory.size() ? reinterpret_cast<float*>(aligned_data(memory, kCacheLine)) : nullptr;
  new (self) StateCache{layout, slots, log_rows, data, owner_of(memory)};
}

void replay_rows(const StateCache& cache, Device& device, int source, int target,
                 const std::vector<int32_t>& log_rows) {
  const WithoutGil without_gil;
  replay(device, cache, source, target, log_rows);
}

}  // namespace

void bind_storage(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::f32)
      .value("float16", Format::f16)
      .value("bfloat16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("int4_k", Format::int4_k)
      .value("fp8", Format::fp8)
      .value("q8_0", Format::int8)
      .value("q4_0", Format::int4)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("q2_0", Format::q2_0)
      .value("q1_0", Format::q1_0)
      .value("tq2_0", Format::tq2_0)
      .value("tq1_0", Format::tq1_0)
      .value("iq4_nl", Format::iq4_nl)
      .value("mxfp4", Format::mxfp4)
      .value("nvfp4", Format::nvfp4)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("iq4_xs", Format::iq4_xs)
      .value("iq3_s", Format::iq3_s)
      .value("iq3_xxs", Format::iq3_xxs)
      .value("iq2_s", Format::iq2_s)
      .value("iq2_xs", Format::iq2_xs)
      .value("iq2_xxs", Format::iq2_xxs)
      .value("iq1_s", Format::iq1_s)
      .value("iq1_m", Format::iq1_m);
  nb::class_<Layout>(module, "Layout")
      .def(nb::init<Format, int, int, int, bool, bool, bool, bool, bool>(), "format"_a, "outputs"_a,
           "inputs"_a, "group"_a = kStep, "wide_scales"_a = false, "has_offsets"_a = false,
           "balanced"_a = false, "factors"_a = false, "one_stream"_a = prefers_one_stream())
      .def_ro("bytes", &Layout::bytes);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", init_matrix<uint8_t>, "layout"_a, "memory"_a, "permutation"_a = nb::none())
      .def("__init__", init_matrix<const uint8_t>, "layout"_a, "memory"_a,
           "permutation"_a = nb::none())
      .def("pack_floats", pack_float_bytes, "device"_a, "source"_a, "format"_a,
           "guide"_a = nb::none())
      .def("pack_codes", pack_code_arrays, "device"_a, "codes"_a, "scales"_a,
           "offsets"_a = nb::none())
      .def("pack_blocks", pack_block_arrays, "device"_a, "blocks"_a, "factors"_a = nb::none(),
           "grid"_a = nb::none());

  nb::enum_<KvType>(module, "KvType")
      .value("float32", KvType::f32)
      .value("float16", KvType::f16)
      .value("int8", KvType::int8);
  nb::class_<KvLayout>(module, "KvLayout")
      .def(nb::init<KvType, int, int, int, int>())
      .def(nb::init<KvType, int, int, int, int, bool>())
      .def_ro("block_bytes", &KvLayout::block_bytes)
      .def("bytes", &KvLayout::bytes);
  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", init_cache, "layout"_a, "blocks"_a, "memory"_a)
      .def("gather", [](const KvCache& cache, const std::vector<int32_t>& block_table,
                        const std::vector<int32_t>& sources,
                        int start) { cache.gather(block_table, sources, start); });

  nb::class_<StateLayout>(module, "StateLayout")
      .def("__init__", init_state_layout)
      .def("bytes", &StateLayout::bytes);
  nb::class_<StateCache>(module, "StateCache")
      .def("__init__", init_state_cache)
      .def("replay", replay_rows);
}

}  // namespace forerun
