// Packing LoRA adapters.
#include "ops/adapter.h"

#include "bindings/bindings.h"
#include "core/device.h"

namespace forerun {
namespace {

using Bytes = Array<const uint8_t, 2>;
// A base matrix, the bytes of A and of B, and the scale.
using UpdateFields = std::tuple<Matrix, Bytes, Bytes, float>;

void init_adapter(Adapter* adapter, Device& device, Format format,
                  const std::vector<UpdateFields>& updates) {
  const size_t size = format == Format::f16 ? 2 : 4;
  std::vector<Adapter::Source> sources;
  for (const auto& [base, a, b, scale] : updates) {
    const size_t rank = a.shape(0);
    check(rank <= kLargestRank && a.shape(1) == base.layout.inputs * size &&
              b.shape(0) == static_cast<size_t>(base.layout.outputs) && b.shape(1) == rank * size,
          "an adapter's factors do not fit their matrix");
    sources.push_back({base, a.data(), b.data(), static_cast<int>(rank), scale});
  }
  new (adapter) Adapter(device.kernels, format, sources);
}

}  // namespace

void bind_adapter(nb::module_& module) {
  nb::class_<Adapter>(module, "PackedAdapter").def("__init__", init_adapter);
}

}  // namespace forerun
