// Arm NEON with the dot product extension: Apple silicon, and Graviton 2 and later.
#include "kernels/neon/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 24;  // that fit the registers

ChooseMatmul neon_matmul;
extern constinit const Kernels neon_kernels = make_kernels<kSums>("neon", neon_matmul);

}  // namespace forerun
