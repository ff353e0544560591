#include "core/device.h"

#include <unistd.h>

#include <stdexcept>

#include "kernels/choice.h"

namespace forerun {
namespace {

const Kernels& kernels_named(const std::string& isa) {
  for (const Kernels* kernels : runnable_kernels()) {
    if (isa == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + isa);
}

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
  return names;
}

Device::Crew::Crew(int threads) : process(getpid()), pool(threads) {}

Device::Device(const std::string& isa, int threads)
    : kernels(kernels_named(isa)), crew_(std::make_unique<Crew>(threads)) {
  thread_scratch.resize(threads);
}

// A crew inherited through a fork is leaked: its threads do not exist here to be joined.
Device::~Device() {
  if (crew_->process != getpid()) static_cast<void>(crew_.release());
}

std::unique_lock<std::mutex> Device::acquire() {
  if (crew_->process != getpid()) {
    const int threads = crew_.release()->pool.threads();
    crew_ = std::make_unique<Crew>(threads);
  }
  return std::unique_lock(crew_->busy);
}

}  // namespace forerun
