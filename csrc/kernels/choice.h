#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace forerun {

// The kernel tables that this processor can run, fastest first. Test builds add emulated sets last.
std::vector<const Kernels*> runnable_kernels();

}  // namespace forerun
