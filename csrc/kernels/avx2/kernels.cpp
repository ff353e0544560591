// AVX2 with FMA and F16C, and the same with AVX-VNNI (Intel Core, from the 12th generation).
#include "kernels/avx2/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 12;  // that fit the registers

#if defined(FORERUN_EMULATING)
ChooseMatmul emulated_avx_vnni_matmul;
extern constinit const Kernels emulated_avx_vnni_kernels =
    make_kernels<kSums>("emulated-avx-vnni", emulated_avx_vnni_matmul);
#else
ChooseMatmul avx2_matmul;
extern constinit const Kernels avx2_kernels = make_kernels<kSums>("avx2", avx2_matmul);
ChooseMatmul avx_vnni_matmul;
extern constinit const Kernels avx_vnni_kernels = make_kernels<kSums>("avx-vnni", avx_vnni_matmul);
#endif

}  // namespace forerun
