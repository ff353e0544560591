// Any processor: the compiler maps 16-byte vectors onto SSE2, NEON or scalars.
#include "kernels/portable/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 8;  // that fit the registers

ChooseMatmul portable_matmul;
extern constinit const Kernels portable_kernels = make_kernels<kSums>("portable", portable_matmul);

}  // namespace forerun
