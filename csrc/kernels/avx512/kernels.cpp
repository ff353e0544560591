// AVX-512 with VNNI, with and without BF16.
#include "kernels/avx512/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 24;  // that fit the registers

#if defined(FORERUN_EMULATING)
ChooseMatmul emulated_avx512_matmul;
extern constinit const Kernels emulated_avx512_kernels =
    make_kernels<kSums>("emulated-avx512", emulated_avx512_matmul);
#else
ChooseMatmul avx512_matmul;
extern constinit const Kernels avx512_kernels = make_kernels<kSums>("avx512", avx512_matmul);
ChooseMatmul avx512_vnni_matmul;
extern constinit const Kernels avx512_vnni_kernels =
    make_kernels<kSums>("avx512-vnni", avx512_vnni_matmul);
#endif

}  // namespace forerun
