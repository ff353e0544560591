#include "core/device.h"

#include <pthread.h>

#include <memory>
#include <stdexcept>

#include "kernels/choice.h"

namespace forerun {
namespace {

// The forks between the process that loaded this module and this one. Process ids can repeat.
int forks_so_far = 0;
[[maybe_unused]] const int fork_counter = pthread_atfork(nullptr, nullptr, [] { ++forks_so_far; });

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

Device::Crew::Crew(int threads) : forks(forks_so_far), pool(threads) {
  scratch.transients.resize(threads);
  scratch.by_thread.resize(threads);
}

Device::Device(const std::string& isa, int threads)
    : kernels(kernels_named(isa)), threads(threads), crew_(new Crew(threads)) {}

// A crew inherited through a fork is leaked: its threads do not exist here to be joined.
Device::~Device() {
  if (Crew* crew = crew_; crew->forks == forks_so_far) delete crew;
}

std::unique_lock<std::mutex> Device::acquire() { return std::unique_lock(own_crew().busy); }

std::unique_lock<std::mutex> Device::try_acquire() {
  return std::unique_lock(own_crew().busy, std::try_to_lock);
}

Device::Crew& Device::own_crew() {
  Crew* crew = crew_;
  if (crew->forks != forks_so_far) {
    auto fresh = std::make_unique<Crew>(crew->pool.threads());
    // If another thread of the child was first, `crew` becomes the one that it made.
    if (crew_.compare_exchange_strong(crew, fresh.get())) crew = fresh.release();
  }
  return *crew;
}

}  // namespace forerun
