#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace forerun {

// Fastest first. Test builds add emulated sets at the end.
std::vector<const Kernels*> runnable_kernels();

}  // namespace forerun
