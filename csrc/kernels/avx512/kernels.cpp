// AVX-512 with VNNI: with AMX, with BF16, or with neither.
#include "kernels/avx512/primitives.h"
// The generic kernels are written against those.
#include "kernels/generic/table.h"

namespace forerun {

constexpr int kSums = 24;  // that fit the registers

#if defined(FORERUN_EMULATING)
ChooseMatmul emulated_avx512_matmul;
extern constinit const Kernels emulated_avx512_kernels =
    make_kernels<kSums>("emulated-avx512", emulated_avx512_matmul);
ChooseMatmul emulated_amx_matmul;
extern constinit const Kernels emulated_amx_kernels =
    make_kernels<kSums>("emulated-amx", emulated_amx_matmul);
#else
ChooseMatmul amx_matmul;
extern constinit const Kernels amx_kernels = make_kernels<kSums>("amx", amx_matmul);
ChooseMatmul avx512_matmul;
extern constinit const Kernels avx512_kernels = make_kernels<kSums>("avx512", avx512_matmul);
ChooseMatmul avx512_vnni_matmul;
extern constinit const Kernels avx512_vnni_kernels =
    make_kernels<kSums>("avx512-vnni", avx512_vnni_matmul);
#endif

}  // namespace forerun
