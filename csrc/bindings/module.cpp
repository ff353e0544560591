#include <atomic>

#include "bindings/bindings.h"
#include "core/device.h"

namespace forerun {
namespace {

// Reads the array once with all threads. The checksum keeps the reads from being optimised away.
uint32_t stream(Device& device, const Array<const uint8_t, 1>& memory, bool prefetch) {
  constexpr size_t kTaskBytes = 1 << 20;
  check(memory.size() % kTaskBytes == 0, "stream whole mebibytes");
  const WithoutGil without_gil;
  const auto turn = device.acquire();
  std::atomic<uint32_t> checksum = 0;
  device.pool().run(static_cast<int>(memory.size() / kTaskBytes), [&](int task, int) {
    checksum ^= device.kernels.stream(memory.data() + task * kTaskBytes, kTaskBytes, prefetch);
  });
  return checksum;
}

}  // namespace
}  // namespace forerun

NB_MODULE(_native, module) {
  using namespace forerun;
  // Engines commonly live until the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("supported_isas", supported_isas);
  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("stream", stream);
  bind_storage(module);
  bind_adapter(module);
  bind_program(module);
  bind_sampling(module);
}
