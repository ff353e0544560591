// Arm NEON with the dot product extension: Apple silicon, and Graviton 2 and later.
#include "kernels/neon/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 24;  // that fit the registers

ChooseMatmul neon_matmul;
extern constinit const Kernels neon_kernels = make_kernels<kSums>("neon", neon_matmul);

// Graviton 3 and later. Apple's processors have i8mm too, but gain nothing from it.
#if defined(__linux__)
ChooseMatmul i8mm_matmul;
extern constinit const Kernels i8mm_kernels = make_kernels<kSums>("i8mm", i8mm_matmul);
#endif

}  // namespace forerun
